//! Ops called with absurd arguments may succeed or fail, but must not panic, blame a kernel, or hang.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use cantus::args::{Creation, Index};
use cantus::prelude::*;
use cantus::stablehlo::{self, Dimensions};
use cantus::{ErrorKind, Scalar};

use crate::harness::{Rng, round};

const SEEDS: u64 = 400;
/// In seconds of silence.
const PATIENCE: usize = 30;
const EXTREMES: [i64; 12] = [
    i64::MIN,
    i64::MIN + 1,
    i64::MAX,
    i64::MAX - 1,
    1 << 62,
    1 << 58,
    1 << 57,
    1 << 32,
    -(1 << 40),
    1 << 31,
    65,
    -7,
];

/// Draws arguments, mostly sound ones, so that an absurd one gets past the checks of the others.
struct Arguments {
    rng: RefCell<Rng>,
    device: Device,
    dtype: DType,
    len: usize,
    log: mpsc::Sender<Event>,
}

enum Event {
    Started(&'static str, u64),
    Drew(String),
    Failed(String),
}

impl Arguments {
    fn below(&self, count: usize) -> usize {
        self.rng.borrow_mut().below(count)
    }

    fn logged<T: std::fmt::Debug>(&self, value: T) -> T {
        self.log.send(Event::Drew(format!("{value:?}"))).ok();
        value
    }

    fn either<T: Clone>(&self, sound: &[T], absurd: &[T]) -> T {
        let items = if self.below(4) == 0 { absurd } else { sound };
        self.rng.borrow_mut().pick(items)
    }

    fn flag(&self) -> bool {
        self.logged(self.below(2) == 0)
    }

    fn int(&self) -> i64 {
        self.logged(self.either(&[0, 1, 1, 2, -1], &EXTREMES))
    }

    fn size(&self) -> usize {
        self.logged(self.either(&[0, 1, 2, 3], &[usize::MAX, 1 << 63, 1 << 58, 1 << 32]))
    }

    fn list(&self, sound_len: usize) -> Vec<i64> {
        let len = if self.below(8) == 0 { self.either(&[0, 1, 2, 3, 4], &[65]) } else { sound_len };
        self.logged((0..len).map(|_| self.either(&[0, 1, 1, 2, 2, 3, -1], &EXTREMES)).collect())
    }

    fn float(&self) -> f64 {
        self.logged(self.either(
            &[0.0, 0.5, 1.0, 2.0],
            &[f64::NAN, f64::INFINITY, f64::MIN, f64::MAX, 5e-324, -1.0, 1e18],
        ))
    }

    fn number(&self) -> Scalar {
        match self.below(3) {
            0 => self.int().into(),
            1 => self.size().into(),
            _ => self.float().into(),
        }
    }

    fn creation(&self) -> Creation {
        (&self.device, self.logged(self.either(&[self.dtype], DType::ALL))).into()
    }

    /// A huge one is empty unless the device is the meta device, where reading it all costs nothing.
    fn of(&self, rank: usize, dtype: DType, value: i64) -> Tensor {
        let rank =
            if self.below(8) == 0 { self.either(&[0, 1, 2, 3, 4, 5], &[63, 64]) } else { rank };
        let mut shape = vec![if rank > 5 { 1 } else { self.len }; rank];
        if rank > 0 && self.below(3) == 0 {
            shape[self.below(rank)] = self.either(&[0, 1, 5], &[0]);
        }
        if rank > 0 && self.below(4) == 0 && (shape.contains(&0) || self.device == Device::meta()) {
            let axis = self.below(rank);
            shape[axis] *= self.either(&[1 << 31, 1 << 52], &[1 << 57]);
        }
        let dtype = if self.below(8) == 0 { self.either(DType::ALL, DType::ALL) } else { dtype };
        let (shape, dtype) = self.logged((shape, dtype));
        let one = Tensor::new(value, (&self.device, dtype));
        if dtype.is_inexact() { one.requires_grad() } else { one }.broadcast_to(shape)
    }

    fn x(&self, rank: usize) -> Tensor {
        self.of(rank, self.dtype, 1)
    }

    fn ids(&self, rank: usize) -> Tensor {
        self.of(rank, DType::I64, self.int())
    }

    fn mask(&self, rank: usize) -> Tensor {
        self.of(rank, DType::Bool, 1)
    }

    fn indices(&self) -> Vec<Index> {
        let index = |_| match self.logged(self.below(9)) {
            0 => self.int().into(),
            1 => (self.int()..=self.int()).into(),
            2 | 3 => span(self.int(), self.int()).step(self.int()).into(),
            4 => self.list(2).into(),
            5 => self.ids(1).into(),
            6 => self.mask(1).into(),
            7 => NewAxis.into(),
            _ => Ellipsis.into(),
        };
        (0..self.below(4)).map(index).collect()
    }

    fn conv(&self) -> Conv {
        (0..self.below(4)).fold(Conv::new(), |options, _| match self.logged(self.below(7)) {
            0 => options.stride(self.list(1)),
            1 => options.padding(self.list(1)),
            2 => options.dilation(self.list(1)),
            3 => options.output_padding(self.list(1)),
            4 => options.groups(self.int()),
            5 => options.same_size(true),
            _ => options.bias(&self.x(1)),
        })
    }

    fn pool(&self) -> Pool {
        let options = Pool::new().ceil_mode(self.flag()).count_include_pad(self.flag());
        (0..self.below(3)).fold(options, |options, _| match self.logged(self.below(3)) {
            0 => options.stride(self.list(1)),
            1 => options.padding(self.list(1)),
            _ => options.dilation(self.list(1)),
        })
    }

    fn norm(&self) -> Norm {
        let options = Norm::new().eps(self.float()).momentum(self.float());
        if self.flag() { options.weight(&self.x(1)).bias(&self.x(1)) } else { options }
    }

    fn classes(&self) -> ClassLoss {
        let options = ClassLoss::new().ignore_index(self.int()).label_smoothing(self.float());
        if self.flag() { options.weight(&self.x(1)) } else { options }
    }

    fn padding(&self) -> Padding {
        let modes = [
            Padding::Constant(self.float()),
            Padding::Reflect,
            Padding::Replicate,
            Padding::Circular,
        ];
        self.logged(modes[self.below(4)])
    }

    fn dimensions(&self) -> Dimensions {
        let dimensions = Dimensions::new(self.list(1)).offset_dims(self.list(1));
        if self.flag() {
            dimensions
        } else {
            dimensions.index_vector_dim(self.int()).collapsed_dims(self.list(0))
        }
    }

    fn equation(&self) -> &'static str {
        self.logged(self.either(
            &["ij,jk", "...,...", "i...,...i->...", "ii,jj->"],
            &["", ",", "->", "ij,jk->ii", "é,ü", "......,i->->"],
        ))
    }
}

fn last(parts: Result<Vec<Tensor>>) -> Tensor {
    Tensor::attempt(|| Ok(parts?.pop().unwrap_or_else(|| Tensor::from(0))))
}

fn assigned(mut x: Tensor, assign: impl FnOnce(&mut Tensor)) -> Tensor {
    assign(&mut x);
    x
}

type Call = (&'static str, fn(&Arguments) -> Tensor);

macro_rules! calls {
    ($a:ident: $($call:expr;)*) => { &[$((stringify!($call), |$a| $call)),*] };
}

const CALLS: &[Call] = calls! { a:
    Tensor::full(a.list(2), a.number(), a.creation());
    Tensor::from_vec(vec![1u8; 2], a.list(2), a.creation());
    Tensor::arange(a.number(), a.number(), a.number(), a.creation());
    Tensor::linspace(a.float(), a.float(), a.int(), a.creation());
    Tensor::logspace_with(a.float(), a.float(), a.size(), Spacing::new().base(a.float()), a.creation());
    Tensor::geomspace(a.float(), a.float(), a.int(), a.creation());
    Tensor::eye(a.int(), a.size(), a.int(), a.creation());
    Tensor::tri(a.size(), a.int(), a.int(), a.creation());
    Tensor::randn(a.list(2), a.creation());
    Tensor::uniform(a.list(1), a.float()..a.float(), a.creation());
    Tensor::normal(a.list(1), a.float(), a.float(), a.creation());
    Tensor::randint(a.list(1), a.int()..a.int(), a.creation());
    Tensor::randperm(a.size(), a.creation());
    a.x(2).multinomial_with(a.int(), Multinomial::new().replacement(a.flag()));
    a.x(2).dropout(a.float());
    a.x(2) * a.x(1) - a.number();
    a.x(2).pow(a.number());
    a.ids(2).pow(a.ids(2));
    a.ids(2).floor_divide(a.ids(1));
    a.ids(2).remainder(a.number());
    -a.ids(1).abs() & a.number();
    assigned(a.x(2), |x| *x /= a.x(1));
    a.x(2).clamp(a.number(), a.number());
    a.x(2).logaddexp(a.number());
    a.x(2).isclose(&a.x(1), a.float(), a.float());
    a.x(2).elu(a.float()).angle().relu6();
    a.mask(2).if_else(a.x(2), a.number());
    a.x(2).masked_fill(&a.mask(2), a.number());
    a.x(3).sum(a.list(1));
    a.x(3).prod(keep(a.list(1)));
    a.x(3).amax(a.list(1));
    a.x(3).argmin(a.list(2));
    a.x(3).all(a.list(1));
    a.x(3).max_with_index(a.list(1))[0].clone();
    a.x(3).median(a.list(1))[0].clone();
    a.x(3).std_with(a.list(1), Variance::new().correction(a.float()));
    a.x(3).norm_with(a.list(1), a.float());
    a.x(3).logsumexp(a.list(1));
    a.x(2).sum_to_shape(a.list(2));
    a.x(3).cumprod(a.int());
    a.x(3).softmax(a.int());
    a.x(3).sort(a.int())[0].clone();
    a.x(3).topk(a.int(), a.int())[0].clone();
    a.x(2).reshape(a.list(2));
    a.x(3).flatten(a.int(), a.int());
    a.x(2).unflatten(a.int(), a.list(2));
    a.x(2).unsqueeze(a.int()).squeeze(a.list(1));
    a.x(2).permute(a.list(2));
    a.x(3).movedim(a.int(), a.int()).transpose(a.int(), a.int());
    a.x(1).broadcast_to(a.list(2)).contiguous();
    a.x(1).broadcast_leading(a.list(1)).broadcast_trailing(a.list(1));
    a.x(3).narrow(a.int(), a.int(), a.size());
    a.x(3).select(a.int(), a.int()).flip(a.list(1));
    last(a.x(2).split_vec(a.list(2), a.int()));
    last(a.x(2).chunk_vec(a.size(), a.int()));
    last(a.x(2).unbind(a.int()));
    Tensor::cat(&[a.x(2), a.x(2)], a.int());
    Tensor::cat(&vec![a.x(2); 300], a.int());
    Tensor::stack(&[a.x(2), a.x(2)], a.int());
    a.x(3).roll(a.list(1), a.list(1));
    a.x(2).tile(a.list(2));
    a.x(2).repeat_interleave(a.size(), a.int());
    a.x(2).pad_with(a.list(2), a.padding());
    a.x(2).tril(a.int());
    a.x(3).diagonal(a.int(), a.int(), a.int());
    a.x(2).diag_embed(a.int(), a.int(), a.int());
    a.x(2).trace();
    a.x(3).at(&a.indices()[..]);
    a.x(2).at((a.ids(1), a.ids(1)));
    assigned(a.x(3), |x| x.set_at(&a.indices()[..], a.number()));
    assigned(a.x(3), |x| x.set_at(&a.indices()[..], a.x(1)));
    a.x(2).gather(a.int(), &a.ids(2));
    a.x(2).scatter(a.int(), &a.ids(2), a.x(2));
    a.x(2).scatter_add(a.int(), &a.ids(2), a.number());
    a.x(2).index_select(a.int(), &a.ids(1));
    a.x(2).index_add(a.int(), &a.ids(1), &a.x(2));
    a.ids(2).embedding(&a.x(2));
    a.ids(2).one_hot(a.size());
    a.x(2).nonzero();
    a.x(2).masked_select(&a.mask(2));
    a.x(3).matmul(&a.x(3));
    a.x(2).linear(&a.x(2), Some(&a.x(1)));
    a.x(1).outer(&a.x(1));
    a.x(3).tensordot(&a.x(3), a.list(1), a.list(1));
    Tensor::einsum(a.equation(), &[a.x(2), a.x(2)]);
    stablehlo::dot_general(&a.x(3), &a.x(3), (a.list(1), a.list(1)), (a.list(1), a.list(1)));
    stablehlo::broadcast_in_dim(&a.x(1), a.list(2), a.list(1));
    stablehlo::slice(&a.x(1), a.list(1), a.list(1), a.list(1));
    stablehlo::pad(&a.x(1), a.number(), a.list(1), a.list(1), a.list(1));
    stablehlo::dynamic_slice(&a.x(2), &a.ids(1), a.list(2));
    stablehlo::dynamic_update_slice(&a.x(2), &a.x(2), &a.ids(1));
    stablehlo::gather(&a.x(1), &a.ids(1).unsqueeze(-1), &a.dimensions(), a.list(1));
    stablehlo::scatter_add(&a.x(1), &a.ids(1).unsqueeze(-1), &a.x(2), &a.dimensions());
    a.x(3).conv1d_with(&a.x(3), a.conv());
    a.x(4).conv2d_with(&a.x(4), a.conv());
    a.x(3).conv_transpose1d_with(&a.x(3), a.conv());
    a.x(4).conv_transpose2d_with(&a.x(4), a.conv());
    a.x(3).max_pool1d_with(a.list(1), a.pool());
    a.x(4).max_pool2d_with(a.list(1), a.pool());
    a.x(4).avg_pool2d_with(a.list(1), a.pool());
    a.x(4).max_pool2d_with(1i64 << 57, a.pool().padding(1i64 << 56));
    a.x(4).avg_pool2d_with(1i64 << 57, a.pool().padding(1i64 << 56));
    a.x(4).adaptive_avg_pool2d(a.list(2));
    a.x(4).upsample_nearest(a.list(2));
    a.x(4).upsample_bilinear2d_with(a.list(2), Bilinear::new().align_corners(a.flag()));
    a.x(2).layer_norm_with(a.list(1), a.norm());
    a.x(2).rms_norm_with(a.list(1), a.norm());
    a.x(3).group_norm_with(a.int(), a.norm());
    a.x(3).batch_norm_with(&a.x(1), &a.x(1), a.norm());
    a.x(3).batch_norm_train_with(&a.x(1), &a.x(1), a.norm())[0].clone();
    a.x(3).attention_with(&a.x(3), &a.x(3), Attention::new().causal(a.flag()).scale(a.float()));
    a.x(3).attention_with(&a.x(3), &a.x(3), Attention::new().mask(&a.mask(2)).dropout(a.float()));
    a.x(2).cross_entropy_with(&a.ids(1), a.classes());
    a.x(2).nll_loss_with(&a.x(2), a.classes());
    a.x(2).huber_loss_with(&a.x(2), Huber::new().delta(a.float()));
    a.x(2).bce_with_logits_with(&a.x(2), Bce::new().pos_weight(&a.x(1)));
};

/// Waits for `y`, and for its gradients unless it is a view too large to go through.
fn outcome(y: &Tensor, device: &Device) -> Result<()> {
    let finish = |x: &Tensor| {
        if *device == Device::meta() { x.shape().map(drop) } else { x.read().wait().map(drop) }
    };
    finish(y)?;
    if y.is_tracked() {
        let gradients = y.backward_with(Backward::new().gradient(&y.detach()))?;
        gradients.iter().try_for_each(|(_, gradient)| finish(gradient))?;
    }
    Ok(())
}

fn call_everything(device: Device, log: mpsc::Sender<Event>) {
    for &(text, call) in CALLS {
        for seed in 0..SEEDS {
            log.send(Event::Started(text, seed)).ok();
            let mut rng = Rng(round() << 32 | seed);
            let (dtype, len) = (
                rng.pick(&[DType::F32, DType::F32, DType::F64, DType::BF16, DType::I32]),
                rng.pick(&[1, 2, 2, 3]),
            );
            let arguments = Arguments {
                rng: RefCell::new(rng),
                device: device.clone(),
                dtype,
                len,
                log: log.clone(),
            };
            let result = catch_unwind(AssertUnwindSafe(|| outcome(&call(&arguments), &device)));
            device.synchronize().unwrap();
            let complaint = match result {
                Ok(Err(error)) if error.kind() == ErrorKind::Kernel => error.to_string(),
                Ok(_) => continue,
                Err(_) => "it panicked".to_owned(),
            };
            log.send(Event::Failed(complaint)).ok();
            break;
        }
    }
}

/// It waits a second at a time, so that a pause of the whole machine does not pass for a hang.
fn next_event(
    events: &mpsc::Receiver<Event>,
) -> std::result::Result<Event, mpsc::RecvTimeoutError> {
    let mut tries = (0..PATIENCE).map(|_| events.recv_timeout(Duration::from_secs(1)));
    let answer = tries.find(|event| !matches!(event, Err(mpsc::RecvTimeoutError::Timeout)));
    answer.unwrap_or(Err(mpsc::RecvTimeoutError::Timeout))
}

fn survives(device: Device) {
    let (log, events) = mpsc::channel();
    let worker = std::thread::spawn(move || call_everything(device, log));
    let (mut current, mut failures) = (String::new(), Vec::new());
    loop {
        match next_event(&events) {
            Ok(Event::Started(text, seed)) => current = format!("`{text}`, seed {seed}, drew"),
            Ok(Event::Drew(value)) => current += &format!(" {value}"),
            Ok(Event::Failed(complaint)) => failures.push(format!("{current}: {complaint}")),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                panic!("\n{}\n{current}: it hangs", failures.join("\n"))
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
        }
    }
    assert!(worker.join().is_ok() && failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn absurd_arguments_do_no_harm_on_the_meta_device() {
    survives(Device::meta());
}

#[test]
fn absurd_arguments_do_no_harm_on_a_small_device() {
    let device = Device::cpu(9);
    device.set_memory_limit(4 << 20);
    survives(device);
}
