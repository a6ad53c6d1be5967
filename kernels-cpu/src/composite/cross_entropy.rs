//! The cross-entropy of logits and labels, without the probabilities in memory.

use cantus_runtime::{Result, bail};

use super::real::Real;
use super::row::{Rows, powers, sum, update};
use super::softmax::{COST, Statistics};
use crate::parallel;
use crate::simd::widest;
use crate::strided::Strided;

#[inline(always)]
fn labelled<T: Copy>(row: &[T], label: i64) -> Result<T> {
    match usize::try_from(label).ok().and_then(|label| row.get(label)) {
        Some(&chosen) => Ok(chosen),
        None => bail!(Index, "label {label} is out of range for {} classes", row.len()),
    }
}

/// The same loss of log-probabilities, which takes one element of each row.
pub fn nll<T: Real>(ignored: i64, inputs: &[Strided], outputs: &[Strided]) -> Result<()> {
    let (x, labels) = (Rows::<T>::of(inputs[0]), Rows::<i64>::of(inputs[1]));
    let (losses, counts) = (Rows::<T>::sized(outputs[0], 1), Rows::<i64>::sized(outputs[1], 1));
    for batch in 0..labels.count {
        // SAFETY: inputs are only read, and the outputs are this kernel's.
        let (labels, count) = unsafe { (labels.get(batch), counts.get_mut(batch)) };
        count[0] = labels.iter().map(|&label| i64::from(label != ignored)).sum();
        parallel::try_split(labels.len(), COST, 64, &|examples| {
            for (&label, row) in
                labels[examples.clone()].iter().zip(batch * labels.len() + examples.start..)
            {
                // SAFETY: ranges of rows are disjoint.
                let (x, loss) = unsafe { (x.get(row), losses.get_mut(row)) };
                loss[0] =
                    if label == ignored { T::ZERO } else { T::of(-labelled(x, label)?.into()) };
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn forward<T: Real>(
    ignored: i64,
    smoothing: f64,
    inputs: &[Strided],
    outputs: &[Strided],
) -> Result<()> {
    let (x, labels) = (Rows::<T>::of(inputs[0]), Rows::<i64>::sized(inputs[1], 1));
    let (losses, stats) = (Rows::<T>::sized(outputs[0], 1), Rows::<T>::of(outputs[1]));
    let [kept, spread] = [1.0 - smoothing, smoothing / x.len as f64].map(T::of);
    parallel::try_split(x.count, x.len * COST, 1, &|rows| {
        widest::<T, _>(
            #[inline(always)]
            || {
                // SAFETY: inputs are only read.
                let mut statistics = unsafe { Statistics::new(x) };
                for row in rows {
                    // SAFETY: ranges of rows are disjoint.
                    let (x, label, loss, stats) = unsafe {
                        (x.get(row), labels.get(row)[0], losses.get_mut(row), stats.get_mut(row))
                    };
                    if label == ignored {
                        loss[0] = T::ZERO;
                        stats.fill(T::ZERO);
                        continue;
                    }
                    let chosen = labelled(x, label)?;
                    let [peak, log_total] = statistics.of(row);
                    stats.copy_from_slice(&[peak, log_total]);
                    let surprise = |x: T| log_total - (x - peak);
                    loss[0] = surprise(chosen);
                    if smoothing > 0.0 {
                        loss[0] = loss[0] * kept + sum([x], |[x]| surprise(x)) * spread;
                    }
                }
                Ok(())
            },
        )
    })
}

/// The labels are in range, or `stats` would have failed.
pub fn backward<T: Real>(ignored: i64, smoothing: f64, inputs: &[Strided], dx: Strided) {
    let [x, stats, dx] = [inputs[0], inputs[2], dx].map(Rows::<T>::of);
    let (labels, dy) = (Rows::<i64>::sized(inputs[1], 1), Rows::<T>::sized(inputs[3], 1));
    let [kept, spread] = [1.0 - smoothing, smoothing / x.len as f64].map(T::of);
    parallel::split(x.count, x.len * COST, 1, &|rows| {
        widest::<T, _>(
            #[inline(always)]
            || {
                for row in rows {
                    // SAFETY: ranges of rows are disjoint.
                    let (x, label, stats, dy, dx) = unsafe {
                        (
                            x.get(row),
                            labels.get(row)[0],
                            stats.get(row),
                            dy.get(row)[0],
                            dx.get_mut(row),
                        )
                    };
                    if label == ignored {
                        dx.fill(T::ZERO);
                        continue;
                    }
                    let (peak, log_total, label) = (stats[0], stats[1], label as usize);
                    powers(dx, [x], |_, [x]| x - peak - log_total);
                    let chosen = dx[label];
                    update(dx, [], |share, []| (share - spread) * dy);
                    dx[label] = (chosen - spread - kept) * dy;
                }
            },
        );
    });
}
