//! The `--trace` option that the examples share.

use std::path::PathBuf;

use cantus::prelude::*;

#[derive(clap::Args, Clone, Default)]
pub struct Timeline {
    /// Saves a timeline for https://ui.perfetto.dev, and prints the time by op. Each of several ranks
    /// writes FILE.rankN.json
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
}

impl Timeline {
    /// Runs `work`, and traces it if that was asked for. A run that fails is saved too.
    pub fn record<T, E: From<cantus::Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if self.trace.is_none() {
            return work();
        }
        self.check()?;
        let (outcome, trace) = Trace::record(work)?;
        let saved = self.save(&trace);
        let value = outcome?;
        Ok(saved.map(|()| value)?)
    }

    /// Fails if the file cannot be written, which is better known before a long run.
    pub fn check(&self) -> Result<()> {
        self.path()?.map_or(Ok(()), |path| Trace::record(|| ())?.1.save(path))
    }

    /// Saves `trace`, if that was asked for.
    pub fn save(&self, trace: &Trace) -> Result<()> {
        let Some(path) = self.path()? else { return Ok(()) };
        trace.save(&path)?;
        if World::current()?.rank() == 0 {
            eprintln!("{trace}\nthe timeline is in {}", path.display());
        }
        Ok(())
    }

    fn path(&self) -> Result<Option<PathBuf>> {
        let Some(path) = &self.trace else { return Ok(None) };
        Ok(Some(match World::current()? {
            world if world.size() == 1 => path.clone(),
            world => path.with_extension(format!("rank{}.json", world.rank())),
        }))
    }
}
