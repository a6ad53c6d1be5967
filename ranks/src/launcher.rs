//! What the environment says of the launcher that started this process.
//!
//! Variables are inherited, so they may speak of an outer launch: `mpirun` runs within a step of Slurm,
//! and so does the shell of `srun --pty`. The innermost launcher counts.

use std::fmt;

/// The evidence that this process may be one of several.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launch {
    /// The variable gives their number, which is at least two.
    Sized(&'static str, usize),
    /// The variable gives this one's rank, and only MPI can tell how many there are.
    Ranked(&'static str, usize),
}

/// Slurm's `SLURM_NTASKS` will not do, since a program that a batch script runs alone has it too.
const STEP_SIZE: &str = "SLURM_STEP_NUM_TASKS";

impl Launch {
    /// `None` if this process is alone.
    pub fn of_process() -> Option<Self> {
        Self::of(|name| std::env::var(name).ok())
    }

    fn of(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &'static str| Some((name, variable(name)?.parse::<usize>().ok()?));
        let sized = |(name, size)| (size > 1).then_some(Self::Sized(name, size));
        let ranked = |(name, rank)| Self::Ranked(name, rank);
        let step = number(STEP_SIZE).map(|(_, size)| size);
        // Slurm's plugins set PMI's and PMIx's variables for its own tasks too.
        let is_hydra = variable("MPI_LOCALNRANKS").is_some();
        let pmi = number("PMI_SIZE").filter(|&(_, size)| is_hydra || step != Some(size));
        if let Some(size) = number("OMPI_COMM_WORLD_SIZE").or(pmi).or(number("MV2_COMM_WORLD_SIZE"))
        {
            return sized(size);
        }
        let Some(size) = step else {
            return ["PMIX_RANK", "PALS_RANKID", "PMI_RANK"]
                .into_iter()
                .find_map(number)
                .map(ranked);
        };
        if variable("PMIX_NAMESPACE").is_some_and(|name| !name.starts_with("slurm.")) {
            return number("PMIX_RANK").map(ranked);
        }
        // Only the first task has the terminal. A shell there gives each command a process group of its
        // own, while a task, or a program that its script runs, is in the task's.
        let is_typed_in_shell = variable("SLURM_PTY_PORT").is_some()
            && number("SLURM_PROCID").is_none_or(|(_, rank)| rank == 0)
            && !variable("SLURM_TASK_PID").is_some_and(|task| shares_process_group(&task));
        if is_typed_in_shell { None } else { sized((STEP_SIZE, size)) }
    }

    /// Whether there are others for certain.
    pub fn has_others(self) -> bool {
        !matches!(self, Self::Ranked(_, 0))
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sized(variable, size) => {
                write!(f, "this is one of {size} processes, says {variable}")
            }
            Self::Ranked(variable, rank) => {
                write!(f, "this is rank {rank} of a job, says {variable}")
            }
        }
    }
}

fn shares_process_group(pid: &str) -> bool {
    let group = |pid: &str| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // The program's name, which may hold anything, is followed by its state, parent and group.
        stat.rsplit_once(')')?.1.split_whitespace().nth(2)?.parse::<u32>().ok()
    };
    group(pid).is_some_and(|theirs| group("self") == Some(theirs))
}

#[cfg(test)]
mod tests {
    use super::Launch::{self, Ranked, Sized};
    use super::STEP_SIZE;

    const STEP: &str = "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0";
    const PLUGINS: [&str; 3] =
        ["", "PMI_RANK=0 PMI_SIZE=4", "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0"];

    /// A later setting of a variable wins.
    fn launch(settings: &str) -> Option<Launch> {
        Launch::of(|name| {
            let mut pairs = settings.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.rfind(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        })
    }

    #[test]
    fn a_launcher_of_one_process_or_a_batch_script_leaves_it_alone() {
        for settings in ["", "SLURM_NTASKS=4", "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0"] {
            assert_eq!(launch(settings), None, "{settings}");
        }
        assert_eq!(launch(&format!("{STEP} OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0")), None);
    }

    #[test]
    fn the_tasks_of_a_step_are_ranks() {
        for plugin in PLUGINS {
            assert_eq!(launch(&format!("{STEP} {plugin}")), Some(Sized(STEP_SIZE, 4)));
        }
    }

    #[test]
    fn a_launcher_may_give_only_the_rank() {
        for (rank, has_others) in [(0, false), (3, true)] {
            let found = launch(&format!("PMIX_RANK={rank}")).unwrap();
            assert_eq!((found, found.has_others()), (Ranked("PMIX_RANK", rank), has_others));
        }
        let within_step = "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=2 PMIX_NAMESPACE=prterun-node-9@1";
        assert_eq!(launch(within_step), Some(Ranked("PMIX_RANK", 2)));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_command_of_an_interactive_step_is_alone_unless_a_launcher_runs_it() {
        use std::os::unix::process::CommandExt;
        use std::process::{Command, Stdio};

        let mut shell = Command::new("cat").stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        for plugin in PLUGINS {
            let typed = format!("{STEP} {plugin} SLURM_PTY_PORT=9 SLURM_TASK_PID={}", shell.id());
            let with = |more: &str| launch(&format!("{typed} {more}"));
            assert_eq!(with(""), None, "{plugin}");
            assert_eq!(with("OMPI_COMM_WORLD_SIZE=2"), Some(Sized("OMPI_COMM_WORLD_SIZE", 2)));
            assert_eq!(with("PMI_SIZE=4 MPI_LOCALNRANKS=4"), Some(Sized("PMI_SIZE", 4)));
            // A second `srun`, whose tasks inherit the terminal's variable.
            for task in ["SLURM_PROCID=1".into(), format!("SLURM_TASK_PID={}", std::process::id())]
            {
                assert_eq!(with(&task), Some(Sized(STEP_SIZE, 4)), "{task}");
            }
        }
        shell.wait().unwrap();
    }
}
