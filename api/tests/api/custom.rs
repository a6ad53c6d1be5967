//! Ops that are added from outside the crate.

use cantus::prelude::*;
use cantus::{CustomOp, Error, ErrorKind};

use crate::fixtures::{assert_close, random, values};

/// `scale * sin(x + quarter_turns * π / 2)`, by a kernel. Its rules use the op itself.
struct Wave {
    quarter_turns: u32,
}

impl Wave {
    fn of(quarter_turns: u32, x: &Tensor, scale: &Tensor) -> Tensor {
        Tensor::custom(Self { quarter_turns }, &[x, scale])
    }
}

impl CustomOp for Wave {
    fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
        let phase = f64::from(self.quarter_turns) * std::f64::consts::FRAC_PI_2;
        Ok(Tensor::kernel(inputs, inputs[0].shape()?, DType::F64, move |inputs, output| {
            let pairs = inputs[0].as_slice::<f64>()?.iter().zip(inputs[1].as_slice::<f64>()?);
            for (y, (x, scale)) in output.as_mut_slice::<f64>()?.iter_mut().zip(pairs) {
                *y = scale * (x + phase).sin();
            }
            Ok(())
        }))
    }

    fn backward(
        &self,
        inputs: &[Tensor],
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        let by_x = Self::of(self.quarter_turns + 1, &inputs[0], &(&inputs[1] * gradient));
        Ok(vec![Some(by_x), Some(Self::of(self.quarter_turns, &inputs[0], gradient))])
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Tensor]) -> Result<Tensor> {
        let by_x = Self::of(self.quarter_turns + 1, &inputs[0], &(&inputs[1] * &tangents[0]));
        Ok(by_x + Self::of(self.quarter_turns, &inputs[0], &tangents[1]))
    }
}

/// An op from two closures, with no forward-mode rule.
pub struct Simple<F, B>(pub F, pub B);

impl<F, B> CustomOp for Simple<F, B>
where
    F: Fn(&Tensor) -> Tensor + Send + Sync + 'static,
    B: Fn(&Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
{
    fn name(&self) -> &'static str {
        "a \"simple\" op"
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
        Ok(self.0(&inputs[0]))
    }

    fn backward(
        &self,
        inputs: &[Tensor],
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        self.1(&inputs[0], gradient)
    }
}

#[test]
fn a_kernel_with_rules_works_under_every_transform() {
    let (x, scale) = (random(&[3, 2], 1).t(), random(&[2, 3], 2));
    assert_close(&Wave::of(0, &x, &scale), &(x.sin() * &scale));
    let thorough = Gradcheck::new().order(3).forward(true);
    gradcheck_with(&(x.clone(), scale.clone()), thorough, |(x, scale)| Wave::of(0, x, scale))
        .unwrap();

    let shared = scale.at(0);
    let (custom, composed) =
        (|x: &Tensor| Wave::of(0, x, &shared).prod(0), |x: &Tensor| (x.sin() * &shared).prod(0));
    assert_close(&vmap(hessian(custom))(&x), &vmap(hessian(composed))(&x));
    let by_shared = grad(|shared| vmap(|x| Wave::of(0, x, shared))(&x).sum_all());
    assert_close(&by_shared(&shared), &x.sin().sum(0));
}

#[test]
fn gradcheck_finds_a_wrong_rule_and_a_wrong_second_derivative() {
    let x = random(&[3], 1);
    let off = |x: &Tensor| {
        Tensor::custom(
            Simple(Tensor::sin, |x: &Tensor, g: &Tensor| Ok(vec![Some(g * x.cos() * 1.001)])),
            &[x],
        )
    };
    assert!(
        gradcheck(&x, off)
            .unwrap_err()
            .to_string()
            .contains("derivative 1 by input 0, in element 0")
    );
    let flat = |x: &Tensor| {
        Tensor::custom(
            Simple(Tensor::sin, |x: &Tensor, g: &Tensor| Ok(vec![Some(g * x.detach().cos())])),
            &[x],
        )
    };
    gradcheck(&x, flat).unwrap();
    assert!(
        gradcheck_with(&x, Gradcheck::new().order(2), flat)
            .unwrap_err()
            .to_string()
            .contains("derivative 2")
    );
    assert!(gradcheck(&random(&[100], 1), off).is_err());
    assert_eq!(gradcheck(&x.cast(DType::F32), Tensor::sin).unwrap_err().kind(), ErrorKind::DType);
}

#[test]
fn a_missing_rule_is_an_error_and_never_a_zero() {
    let x = Tensor::from([1.0]);
    let bare = |x: &Tensor| Tensor::kernel(&[x], 1, DType::F64, |_, _| Ok(()));
    let reverse_only = |x: &Tensor| {
        Tensor::custom(Simple(Tensor::sin, |_: &Tensor, _: &Tensor| Ok(vec![None])), &[x])
    };
    assert_eq!(grad_at(&x, bare).unwrap_err().kind(), ErrorKind::Autograd);
    assert_eq!(jvp(&x, &x, bare).unwrap_err().kind(), ErrorKind::Autograd);
    assert!(jvp(&x, &x, reverse_only).unwrap_err().to_string().contains("CustomOp::jvp"));
    assert_eq!(values(&grad_at(&x, reverse_only).unwrap()), [0.0]);
}

#[test]
fn misshapen_gradients_and_lost_captures_are_refused() {
    let x = Tensor::from([1.0, 2.0]).requires_grad();
    let giving = |parts: Vec<Option<Tensor>>| {
        let y = Tensor::custom(
            Simple(Tensor::sum_all, move |_: &Tensor, _: &Tensor| Ok(parts.clone())),
            &[&x],
        );
        y.backward().unwrap_err().kind()
    };
    assert_eq!(giving(vec![]), ErrorKind::Autograd);
    assert_eq!(giving(vec![Some(Tensor::from([1.0]))]), ErrorKind::Shape);
    assert_eq!(giving(vec![Some(Tensor::from([1f32, 1.0]))]), ErrorKind::DType);

    let captured = x.clone();
    let leaky = Simple(move |y: &Tensor| y * &captured, |_: &Tensor, _: &Tensor| Ok(vec![None]));
    assert!(
        Tensor::custom(leaky, &[&x])
            .shape()
            .unwrap_err()
            .to_string()
            .contains("not among its inputs")
    );
}

#[test]
fn a_kernel_that_fails_panics_or_waits_fails_only_its_result() {
    let x = Tensor::from([1.0]);
    let outcome = |y: Tensor| y.read().wait().unwrap_err();
    let failing =
        Tensor::kernel(&[&x], 1, DType::F64, |_, _| Err(Error::new(ErrorKind::Argument, "no")));
    assert_eq!(outcome(failing).kind(), ErrorKind::Argument);
    let panicking = outcome(Tensor::kernel(&[&x], 1, DType::F64, |_, _| panic!("on purpose")));
    assert!(panicking.kind() == ErrorKind::Kernel && panicking.to_string().contains("on purpose"));
    let other = x.clone();
    let waiting =
        Tensor::kernel(&[&x], 1, DType::F64, move |_, _| other.exp().item::<f64>().map(drop));
    assert_eq!(outcome(waiting).kind(), ErrorKind::Kernel);
    assert_eq!(values(&(x + 1.0)), [2.0]);
}

#[test]
fn an_ops_name_stays_text_in_dot() {
    let op = Simple(Tensor::sin, |_: &Tensor, _: &Tensor| Ok(vec![None]));
    let dot = Tensor::custom(op, &[Tensor::from(1.0).requires_grad()]).graph().unwrap().to_dot();
    assert!(dot.contains(r#"[label="a \"simple\" op\n"#), "{dot}");
}

#[test]
fn a_long_chain_of_ops_that_own_tensors_drops() {
    let mut x = Tensor::from(1.0).requires_grad();
    for _ in 0..50_000 {
        let owned = x.clone();
        let backward = move |_: &Tensor, _: &Tensor| Ok(vec![Some(owned.clone())]);
        x = Tensor::custom(Simple(Tensor::clone, backward), &[&x]);
    }
    assert!(x.is_tracked());
    std::thread::Builder::new().stack_size(256 << 10).spawn(|| drop(x)).unwrap().join().unwrap();
}

#[test]
fn a_random_op_follows_the_randomness_of_vmap() {
    let noisy = |x: &Tensor| {
        Tensor::custom(
            Simple(|x: &Tensor| x + x.rand_like(), |_: &Tensor, _: &Tensor| Ok(vec![None])),
            &[x],
        )
    };
    let rows = |randomness| {
        vmap_with(
            &Tensor::zeros([2, 4], &Device::cpu(0)),
            Vmap::new().randomness(randomness),
            noisy,
        )
    };
    let are_equal = |rows: Tensor| values(&rows.at(0)) == values(&rows.at(1));
    assert!(are_equal(rows(Randomness::Same).unwrap()));
    assert!(!are_equal(rows(Randomness::Different).unwrap()));
    assert!(rows(Randomness::Error).is_err());
}
