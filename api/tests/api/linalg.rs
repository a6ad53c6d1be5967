//! What the table of ops cannot draw: flawed, singular and large matrices, and the edges of a derivative.

use cantus::linalg::{self, Cutoff, Form};
use cantus::prelude::*;
use cantus::{ErrorKind, c128, fft};

fn normal(shape: &[usize], dtype: DType) -> Tensor {
    Tensor::randn(shape, (&Device::cpu(0), dtype, &Generator::new(shape[0] as u64)))
}

#[track_caller]
fn assert_near(got: &Tensor, want: impl Into<Tensor>, tolerance: f64) {
    let error = (got.cast(DType::C128) - want.into().cast(DType::C128))
        .abs()
        .amax(..)
        .item::<f64>()
        .unwrap();
    assert!(error <= tolerance, "off by {error}: {got}");
}

#[track_caller]
fn assert_fails(result: &Tensor, words: &str) {
    let error = result.wait().unwrap_err();
    let text = error.to_string();
    assert!(
        error.kind() == ErrorKind::Argument && text.contains(words) && text.contains(file!()),
        "{text}"
    );
}

#[test]
fn a_flaw_names_the_first_such_matrix_and_the_callers_line() {
    let mut batch = Tensor::identity(3, &Device::cpu(0)).broadcast_to([2, 400, 3, 3]);
    for matrix in [7, 399] {
        batch.set_at((1, matrix, 1, 1), 0.0);
    }
    for a in [batch.clone(), batch.requires_grad()] {
        let indefinite =
            "matrix [1, 7] of the batch is not positive definite: its leading minor of order 2";
        assert_fails(&linalg::cholesky(&a), indefinite);
        assert_fails(&linalg::inv(&a), "matrix [1, 7] of the batch is singular: pivot 2");
        assert_fails(&linalg::solve(&a, &a), "matrix [1, 7] of the batch is singular");
        assert_fails(&linalg::matrix_power(&a, -2), "is singular");
    }
    for bad in [f64::NAN, f64::INFINITY] {
        let a = Tensor::from([[1.0, 0.0], [bad, 1.0]]);
        let results =
            [linalg::svdvals(&a), linalg::eigvalsh(&a), linalg::eigvals(&a), linalg::pinv(&a)];
        results
            .iter()
            .for_each(|result| assert_fails(result, "the matrix holds NaN or an infinity"));
        assert_fails(&linalg::cholesky(&a), "the matrix is not positive definite");
        assert!(linalg::matrix_exp(&a).isnan().all(..).item::<bool>().unwrap());
        // The upper triangle is not read.
        assert_near(&linalg::eigvalsh(&a.t()), [1.0, 1.0], 0.0);
        assert_near(&linalg::cholesky(&a.t()), [[1.0, 0.0], [0.0, 1.0]], 0.0);
    }
}

#[test]
fn the_caller_does_not_wait_to_learn_of_a_flaw() -> Result<()> {
    let (open, gate) = crossbeam_channel::bounded::<()>(0);
    let zeros = Tensor::zeros([2, 2], &Device::cpu(61));
    let held = Tensor::kernel(&[&zeros], [2, 2], DType::F32, move |_, _| {
        let _ = gate.recv();
        Ok(())
    });
    let results = [linalg::cholesky(&held), linalg::inv(&held), linalg::matrix_power(&held, -1)];
    assert!(results.iter().all(|result| result.shape().is_ok() && !result.is_ready()));
    drop(open);
    assert!(results.iter().all(|result| result.wait().is_err()));
    Ok(())
}

#[test]
fn singular_matrices_have_factors_and_a_determinant_with_a_gradient() -> Result<()> {
    let a = Tensor::from([[1.0, 2.0, 3.0], [2.0, 4.0, 6.0], [1.0, 0.0, 1.0]]);
    assert_eq!(linalg::det(&a).item::<f64>()?, 0.0);
    assert_eq!(
        linalg::slogdet(&a).map(|part| part.item::<f64>().unwrap()),
        [0.0, f64::NEG_INFINITY]
    );
    let cofactors = [[4.0, 4.0, -4.0], [-2.0, -2.0, 2.0], [0.0, 0.0, 0.0]];
    assert_near(&grad(linalg::det)(&a), cofactors, 1e-13);
    assert_near(&grad(linalg::det)(&Tensor::from([[0.0]])), [[1.0]], 1e-13);
    let [uneven, cofactors] =
        [[1e8f32, 1.0, 0.0], [0.0, 0.0, 1.0]].map(|own| Tensor::from(own).diag_embed(0, 0, 1));
    assert_near(&(grad(linalg::det)(&uneven) / 1e8), cofactors, 1e-6);

    let mut wide = normal(&[40, 50], DType::F64);
    wide.set_at((.., 0), 0.0);
    wide.set_at((.., 20), 0.0);
    let [p, l, u] = linalg::lu(&wide);
    assert_near(&p.matmul(&l).matmul(&u), wide, 1e-13);
    Ok(())
}

#[test]
fn the_pseudoinverse_cuts_off_small_singular_values() {
    let a = Tensor::from([4.0, 1e-3, 1e-17]).diag_embed(0, -2, -1);
    let diagonal = |cutoff| linalg::pinv_with(&a, cutoff).diagonal(0, 0, 1);
    assert_near(&diagonal(Cutoff::new()), [0.25, 1e3, 0.0], 1e-9);
    assert_near(&diagonal(Cutoff::new().rtol(1e-3)), [0.25, 0.0, 0.0], 1e-9);
    assert_near(&diagonal(Cutoff::new().atol(1e-2)), [0.25, 0.0, 0.0], 1e-9);
    // Of the solutions of x + y = 2, the shortest.
    assert_near(
        &linalg::lstsq(&Tensor::from([[1.0, 1.0], [2.0, 2.0]]), &Tensor::from([2.0, 4.0])),
        [1.0, 1.0],
        1e-14,
    );
}

#[test]
fn repeated_values_spoil_only_the_gradients_of_vectors() {
    let unit = Tensor::identity(3, (&Device::cpu(0), DType::F64));
    let losses: [fn(&Tensor) -> Tensor; 4] = [
        |a| linalg::svd(a)[1].sum_all(),
        |a| linalg::eigh(a)[0].sum_all(),
        |a| linalg::eig(a)[0].real().sum_all(),
        |a| -linalg::pinv(a).trace(),
    ];
    for loss in losses {
        assert_near(&grad(loss)(&unit), unit.clone(), 1e-14);
    }
    let through_vectors = grad(|a| {
        let [values, vectors] = linalg::eigh(a);
        (&vectors * values.log()).matmul(&vectors.t()).sum_all()
    });
    assert!(
        through_vectors(&unit).isnan().any(..).item::<bool>().unwrap(),
        "it must not pass for right"
    );
}

#[test]
fn a_tall_matrix_keeps_columns_that_differ_little() {
    // The columns share a mean of 100, beside which their differences are a hundredth.
    let a = normal(&[50_000, 2], DType::F32) + 100.0;
    let [q, r] = linalg::qr(&a);
    assert_near(&q.matmul(&r), a.clone(), 0.05);
    assert_near(&(linalg::svdvals(&a) / linalg::svdvals(&a.cast(DType::F64))), [1.0, 1.0], 1e-4);
}

#[test]
fn tiny_and_huge_matrices_scale() {
    let a = normal(&[4, 4], DType::F32);
    for scale in [1e-30, 1e30] {
        for values in [linalg::svdvals, linalg::eigvalsh, |a: &Tensor| linalg::qr(a)[1].clone()] {
            assert_near(&(values(&(&a * scale)) / scale), values(&a), 1e-5);
        }
    }
}

#[test]
fn a_triangular_complex_matrix_is_its_own_qr_up_to_phases() {
    let a = normal(&[40, 40], DType::C128).triu(0);
    let [q, r] = linalg::qr(&a);
    assert_near(&q.matmul(&r), a, 1e-13);
    assert_near(&r.diagonal(0, 0, 1).imag(), 0.0, 0.0);
}

/// From this order on, threads share a matrix, and the spectra are found by divide and conquer.
#[test]
fn large_matrices_are_factorised_by_all_threads_with_the_same_bits_each_time() {
    let a = normal(&[170, 170], DType::F64);
    let gram = a.matmul(&a.t());
    let (l, x, [q, r]) = (linalg::cholesky(&gram), linalg::solve(&a, &gram), linalg::qr(&a));
    let ([u, s, vh], [w, v]) = (linalg::svd_with(&a, Form::Reduced), linalg::eigh(&gram));
    assert_near(&l.matmul(&l.t()), gram.clone(), 1e-11);
    assert_near(&x, a.t(), 1e-10);
    assert_near(&q.matmul(&r), a.clone(), 1e-12);
    assert_near(&(u * &s).matmul(&vh), a.clone(), 1e-12);
    assert_near(&(&v * w).matmul(&v.t()), gram.clone(), 1e-10);
    assert_near(&linalg::solve(&a, &gram), x, 0.0);
    assert_near(&linalg::eigh(&gram)[1], v, 0.0);
}

#[test]
fn the_gradient_of_a_cholesky_factor_takes_a_few_copies_of_the_matrix() -> Result<()> {
    let (device, n) = (Device::cpu(62), 128);
    let a = (Tensor::identity(n, &device) + 0.5).requires_grad();
    device.set_memory_limit(10 * 4 * n * n);
    let gradient = linalg::cholesky(&a).diagonal(0, 0, 1).log().sum_all().backward()?.wrt(&a);
    assert_near(
        &(gradient * 2).to(&Device::cpu(0)),
        linalg::inv(&a.detach().to(&Device::cpu(0))),
        1e-4,
    );
    Ok(())
}

#[test]
fn autocast_leaves_linear_algebra_in_f32() -> Result<()> {
    let a = normal(&[5, 3], DType::F32);
    assert_near(&autocast(DType::BF16, || linalg::pinv(&a)), linalg::pinv(&a), 0.0);
    assert_eq!(linalg::qr(&a.cast(DType::BF16))[0].dtype()?, DType::BF16);
    Ok(())
}

#[test]
fn a_transform_of_prime_length_finds_its_tone() {
    let len = 4099;
    let angles = Tensor::arange(0, len, 1, (&Device::cpu(0), DType::F64))
        * (std::f64::consts::TAU * 5.0 / len as f64);
    let peak = Tensor::from(5).one_hot(len);
    assert_near(&(fft::fft(&(angles * c128::I).exp()) / len), peak, 1e-12);
}

#[test]
fn bad_sequences_and_windows_name_their_cause() {
    let (x, pair) = (normal(&[4, 1, 3], DType::F32).log_softmax(-1), Tensor::from([[1, 2]]));
    let loss = |targets: &Tensor, steps: i64, len: i64| {
        x.ctc_loss(targets, &Tensor::from([steps]), &Tensor::from([len]))
    };
    let spectra = fft::stft(&normal(&[32], DType::F32), 8);
    let gaps = fft::Stft::new().hop_length(8).window(&fft::hann_window(8, &Device::cpu(0)));
    for (result, cause) in [
        (loss(&pair, 5, 2), "an input's length"),
        (loss(&pair, 4, 3), "a target's length"),
        (loss(&(&pair - 1), 4, 2), "holds the blank"),
        (loss(&(&pair + 1), 4, 2), "no class"),
        (loss(&pair.flatten(0, 1), 4, 1), "must add up"),
        (fft::istft_with(&spectra, 8, gaps), "leave a sample out"),
    ] {
        let error = result.wait().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_near(&loss(&pair.flatten(0, 1), 4, 2), loss(&pair, 4, 2), 0.0);
    assert_eq!(loss(&pair, 1, 2).item::<f32>().unwrap(), f32::INFINITY);
}

#[test]
fn singular_and_defective_matrices_have_eigenvectors() {
    let i = Tensor::arange(0, 100, 1, &Device::cpu(0));
    let (shift, board) = (
        i.eq(i.unsqueeze(1) + 1).narrow(0, 0, 32).narrow(1, 0, 32),
        (&i + i.unsqueeze(1)).remainder(2),
    );
    for a in [shift, board].map(|a| a.cast(DType::F64)) {
        let [values, vectors] = linalg::eig(&a);
        assert_near(&vectors.norm(0), 1.0, 1e-14);
        assert_near(&a.cast(DType::C128).matmul(&vectors), &vectors * values, 1e-12);
    }
}

#[test]
fn blocks_of_ones_have_all_their_singular_values_in_order() {
    let cpu = Device::cpu(0);
    let a = linalg::kron(&Tensor::identity(4, &cpu), &Tensor::ones([32, 32], &cpu));
    let ([u, s, vh], expected) = (linalg::svd(&a), Tensor::full(4, 32.0, &cpu).pad([0, 124]));
    assert_near(&(u * &s).matmul(&vh), a.clone(), 1e-4);
    for values in [s, linalg::svdvals(&a)] {
        assert_near(&values, expected.clone(), 1e-4);
    }
}

#[test]
fn a_subnormal_complex_pivot_divides() {
    let a = Tensor::from([[2e-40f32, 0.0], [1e-40, 1.0]]).cast(DType::C64);
    assert_near(&linalg::lu(&a)[1], [[1.0, 0.0], [0.5, 1.0]], 1e-4);
}

#[test]
fn a_complex_triangle_with_a_zero_on_its_diagonal_solves_nothing() -> Result<()> {
    let zero = Tensor::from([[c128::ZERO]]);
    assert!(
        !linalg::solve_triangular(&zero, &zero, linalg::Triangle::Lower)
            .isfinite()
            .item::<bool>()?
    );
    Ok(())
}

#[test]
fn a_kronecker_product_of_tall_factors_has_every_block() {
    let (a, b) = (normal(&[2, 5, 3], DType::F64), normal(&[4, 6], DType::F64));
    let blocks = Tensor::einsum("nij,kl->nikjl", &[&a, &b]).reshape([2, 20, 18]);
    assert_near(&linalg::kron(&a, &b), blocks, 1e-15);
}
