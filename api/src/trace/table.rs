//! The table of time by op, which is how a trace is displayed.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use cantus_runtime::sort_by_key;

use super::{EventKind, Trace, label};

const ROWS: usize = 20;
/// A long chain's name would push the figures off the screen.
const WIDEST_NAME: usize = 56;

#[derive(Clone, Copy, Default)]
struct Sum {
    count: usize,
    time: Duration,
}

impl Sum {
    fn plus(self, other: Self) -> Self {
        Self { count: self.count + other.count, time: self.time + other.time }
    }
}

fn on_one_line(text: &str) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_default().collect() } else { vec![c] };
    text.chars().flat_map(escaped).collect()
}

/// The end of a long name stays, since that tells the pass.
fn fitted(name: &str) -> String {
    let mut letters = Vec::from_iter(on_one_line(name).chars());
    if letters.len() > WIDEST_NAME {
        letters.splice(WIDEST_NAME / 2 - 1..letters.len() - WIDEST_NAME / 2, ['…']);
    }
    letters.into_iter().collect()
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (failures, work): (Vec<_>, Vec<_>) =
            self.events().iter().partition(|event| event.kind == EventKind::Failure);
        let mut sums = BTreeMap::<String, Sum>::new();
        for event in work {
            let sum = sums.entry(label(event)).or_default();
            *sum = sum.plus(Sum { count: 1, time: event.duration() });
        }
        let mut rows = Vec::from_iter(sums.into_iter().map(|(name, sum)| (fitted(&name), sum)));
        sort_by_key(&mut rows, |(_, sum)| Reverse(sum.time));
        let total =
            |rows: &[(String, Sum)]| rows.iter().map(|row| row.1).fold(Sum::default(), Sum::plus);
        let all = total(&rows);
        let others = rows.split_off(f.precision().unwrap_or(ROWS).min(rows.len()));
        if !others.is_empty() {
            rows.push((format!("{} more", others.len()), total(&others)));
        }

        let width = rows.iter().map(|(name, _)| name.chars().count()).fold(2, usize::max);
        writeln!(
            f,
            "{:width$} {:>8} {:>10} {:>10} {:>7}",
            "op", "count", "total", "mean", "share"
        )?;
        for (name, Sum { count, time }) in rows {
            let mean = time.div_f64(count as f64);
            let share = 100.0 * time.div_duration_f64(all.time.max(Duration::from_nanos(1)));
            writeln!(f, "{name:width$} {count:>8} {time:>10.1?} {mean:>10.1?} {share:>6.1}%")?;
        }
        write!(f, "{:.1?} of work on all devices, in {:.1?}", all.time, self.duration())?;
        if let Some(first) = failures.first().and_then(|event| event.error.as_ref()) {
            write!(f, "\nfailures: {}; the first: {}", failures.len(), on_one_line(first))?;
        }
        self.cut_off().map_or(Ok(()), |note| write!(f, "\n{note}"))
    }
}
