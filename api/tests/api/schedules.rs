//! Schedules of the learning rate.

use cantus::io::Stateful;
use cantus::optim::{Schedule, Sgd};
use cantus::prelude::*;

use crate::fixtures::assert_close;
use crate::optimizers::recorded;

fn two_groups() -> Sgd {
    let [first, second] = [0.0; 2].map(|value| Param::new(Tensor::from(value)).unwrap());
    Sgd::new([first], 1.0).group([second], 4.0, |group| group)
}

#[test]
fn rates_match_pytorch_in_every_group() {
    for (name, mut schedule) in [
        ("warmup-cosine", Schedule::warmup(5).then(Schedule::cosine(15, 0.1))),
        ("linear", Schedule::linear(12, 1.0, 0.25)),
        ("step-decay", Schedule::step_decay(6, 0.3)),
    ] {
        let mut optimizer = two_groups();
        let rates: [f64; 20] = std::array::from_fn(|_| {
            schedule.advance(&mut optimizer).unwrap();
            assert_eq!(optimizer.group_lrs()[1], optimizer.lr() * 4.0);
            optimizer.lr()
        });
        assert_close(&Tensor::from(rates), &recorded(name));
    }
}

#[test]
fn empty_phases_are_passed_over_and_the_last_factor_stays() {
    let schedule = Schedule::warmup(0).then(Schedule::cosine(2, 0.5));
    assert_eq!([0, 1, 2, 3, usize::MAX].map(|at| schedule.factor(at)), [1.0, 0.75, 0.5, 0.5, 0.5]);
    assert_eq!([0, 1].map(|at| Schedule::warmup(1).factor(at)), [1.0, 1.0]);
    assert_eq!(Schedule::cosine(0, 0.5).factor(0), 0.5);
}

#[test]
fn a_rate_of_zero_does_not_lose_the_groups_proportions() {
    let (mut optimizer, mut schedule) = (two_groups(), Schedule::linear(2, 0.0, 1.0));
    for rates in [[0.0, 0.0], [0.5, 2.0]] {
        schedule.advance(&mut optimizer).unwrap();
        assert_eq!(optimizer.group_lrs(), rates);
    }
}

#[test]
fn bad_schedules_are_errors_that_change_nothing() {
    let mut optimizer = two_groups();
    for mut schedule in [
        Schedule::step_decay(0, 0.5),
        Schedule::step_decay(2, 0.5).then(Schedule::warmup(2)),
        Schedule::warmup(2).then(Schedule::cosine(2, f64::NAN)),
        Schedule::linear(2, -1.0, 1.0),
    ] {
        assert!(schedule.advance(&mut optimizer).is_err());
        assert_eq!((schedule.position(), optimizer.lr()), (0, 1.0));
    }
}

#[test]
fn a_schedule_resumes_at_its_position() {
    let (mut optimizer, mut schedule) = (two_groups(), Schedule::warmup(8));
    (0..3).for_each(|_| schedule.advance(&mut optimizer).unwrap());
    let mut resumed = Schedule::warmup(8);
    assert!(resumed.prepare(&optimizer.state().unwrap()).is_err());
    resumed.prepare(&schedule.state().unwrap()).unwrap()();
    resumed.advance(&mut optimizer).unwrap();
    assert_eq!(optimizer.lr(), 0.5);
}
