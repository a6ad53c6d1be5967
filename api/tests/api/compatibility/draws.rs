//! What each random op draws from a fixed position, and how far it moves the generator.

use std::fs;
use std::process::Command;

use cantus::prelude::*;

use crate::fixtures::values;

const START: [u64; 2] = [0x0123_4567_89ab_cdef, 5];
const MARK: &str = "drawn ";

/// Prints the generator's count after `draw`, and then what was drawn.
fn show(name: &str, draw: impl FnOnce() -> Tensor) {
    Generator::global().set_position(START);
    let mut x = draw();
    if x.dtype().unwrap().is_complex() {
        x = Tensor::stack(&[x.real(), x.imag()], -1);
    }
    let numbers = Vec::from_iter(values(&x).iter().map(f64::to_string));
    println!("{MARK}{name}: {} {}", Generator::global().position()[1], numbers.join(" "));
}

#[test]
#[ignore = "other tests run it in a process of its own, where nothing else moves the global generator"]
fn print() -> Result<()> {
    let cpu = &Device::cpu(0);
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64, DType::C64, DType::C128] {
        show(&format!("rand {dtype}"), || Tensor::rand([2, 3], (cpu, dtype)));
        show(&format!("randn {dtype}"), || Tensor::randn([2, 3], (cpu, dtype)));
    }
    for dtype in [DType::BF16, DType::F32, DType::F64] {
        show(&format!("uniform {dtype}"), || Tensor::uniform(5, -2.0..3.0, (cpu, dtype)));
        show(&format!("normal {dtype}"), || Tensor::normal(5, 1.0, 3.0, (cpu, dtype)));
    }
    show("randn far in", || Tensor::randn(100_003, cpu).narrow(0, 100_000, 3));
    show("randint", || Tensor::randint(9, -50..50, cpu));
    show("randint u8", || Tensor::randint(9, 0..256, (cpu, DType::U8)));
    show("randint wide", || Tensor::randint(5, i64::MIN..i64::MAX, cpu).remainder(1000));
    show("randperm", || Tensor::randperm(12, cpu));
    let ones = Tensor::ones([4, 6], cpu);
    show("rand_like", || ones.at(0).rand_like());
    show("randn_like", || ones.at(0).randn_like());
    let weights = Tensor::from([[1.0, 2.0, 3.0, 0.0, 4.0, 5.0], [6.0, 1.0, 1.0, 2.0, 2.0, 3.0]]);
    show("multinomial", || weights.multinomial(4));
    show("multinomial with replacement", || {
        weights.multinomial_with(9, Multinomial::new().replacement(true))
    });
    show("dropout", || ones.dropout(0.5));
    show("attention's dropout", || {
        let x = weights.reshape([1, 2, 3, 2]) / 8.0;
        x.attention_with(&x, &x, Attention::new().dropout(0.5))
    });
    for (name, randomness) in [("same", Randomness::Same), ("different", Randomness::Different)] {
        let options = Vmap::new().randomness(randomness);
        show(&format!("dropout under vmap, {name}"), || {
            Tensor::attempt(|| vmap_with(&ones, options, |row| row.dropout(0.5)))
        });
    }

    let model = DataParallel::new(Param::new(ones.at(0))?, &[cpu.clone(), Device::cpu(1)])?;
    let twice = |x: &Tensor| x.dropout(0.5) + x.dropout(0.5) * 2.0;
    show("dropout on two replicas", || model.forward([&ones], |_, [x]| twice(x)));
    let model = model.micro_batch(1);
    let batch = ones.cumsum(0).square();
    show("dropout on two replicas, in the micro-batches of a step", || {
        let step = model.backward([&batch], |scale, [x]| (twice(x) * scale.tensor()).sum_all());
        step.unwrap().1.wrt(model.module())
    });
    Ok(())
}

fn printed() -> Result<String> {
    let arguments = ["compatibility::draws::print", "--exact", "--ignored", "--nocapture"];
    let output = Command::new(std::env::current_exe()?).args(arguments).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.lines().filter_map(|line| Some(line.split_once(MARK)?.1.to_owned() + "\n")).collect())
}

fn file_of(version: &str) -> String {
    format!("{}/tests/api/compatibility/{version}-draws.txt", env!("CARGO_MANIFEST_DIR"))
}

fn parse(line: &str) -> (&str, Vec<f64>) {
    let (name, numbers) = line.split_once(": ").unwrap();
    (name, numbers.split(' ').map(|number| number.parse().unwrap()).collect())
}

#[test]
fn every_random_op_draws_what_it_did_in_0_1_0() -> Result<()> {
    let (now, then) = (printed()?, fs::read_to_string(file_of("0.1.0"))?);
    assert!(!then.is_empty());
    for (name, recorded) in then.lines().map(parse) {
        let (_, drawn) = now.lines().map(parse).find(|line| line.0 == name).expect(name);
        // The last bits of an `f32` logarithm or sine may change.
        let is_close = drawn.iter().zip(&recorded).all(|(a, b)| (a - b).abs() < 1e-5);
        assert!(is_close && drawn.len() == recorded.len(), "{name}: {drawn:?}, not {recorded:?}");
    }
    Ok(())
}

#[test]
#[ignore = "writes the file of this version"]
fn write_fixture() -> Result<()> {
    let path = file_of(env!("CARGO_PKG_VERSION"));
    assert!(!fs::exists(&path)?, "{path} must stay as it is");
    Ok(fs::write(path, printed()?)?)
}
