//! A test of the including example's flags. `.ci/api` records the lines that it prints.

use clap::CommandFactory;

#[test]
fn each_is_long_and_explained() {
    let mut command = crate::Options::command();
    command.build();
    for flag in command.get_arguments().filter(|flag| flag.get_id() != "help") {
        assert!(flag.get_long().is_some() && flag.get_help().is_some(), "{flag}");
        let mut facts = Vec::new();
        facts.extend(flag.is_required_set().then(|| "is required".to_owned()));
        facts.extend(
            flag.get_default_values().iter().map(|it| format!("defaults to {}", it.display())),
        );
        let choices = flag.get_possible_values();
        let choices = choices.iter().map(|choice| format!("takes {}", choice.get_name()));
        for name in flag.get_long_and_visible_aliases().unwrap() {
            for rest in [facts.join(" ")].into_iter().chain(choices.clone()) {
                println!("\nexample {} --{name} {rest}", command.get_name());
            }
        }
    }
}
