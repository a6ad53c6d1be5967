//! The test double itself.

use crate::process::double;

#[test]
fn the_double_catches_planted_bugs() {
    let Some(mut command) = double() else { return };
    let output = command.arg("planted-bugs").output().unwrap();
    let [verdicts, reports] = [&output.stdout, &output.stderr].map(|x| String::from_utf8_lossy(x));
    assert!(output.status.success(), "{verdicts}{reports}");
}
