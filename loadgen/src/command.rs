//! `millrace loadgen` and its subcommands.

use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::html::{self, Run};
use crate::report::{self, Document, Outcome, Report, Thresholds};
use crate::run::{Interrupted, Options, Plan, Progress, run};
use crate::workload::Flags;
use crate::{Interrupt, sweep, units};

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(after_help = "Exit status: 0 passed, 1 the run was broken, 2 bad usage, 3 the audit failed, \
                        4 a threshold was missed, 130 interrupted.")]
pub struct Command {
    #[command(subcommand)]
    subcommand: Option<Subcommand>,

    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    workload: Flags,

    /// Find the highest rate whose p99 acknowledgement is within this, by whole runs that start from --rate
    #[arg(long, value_parser = units::duration, value_name = "TIME", conflicts_with = "hdr_log")]
    sweep_p99: Option<Duration>,

    #[command(flatten)]
    thresholds: Thresholds,

    /// Write the whole result as JSON. Here and below, - is standard output
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    json: Option<PathBuf>,

    #[command(flatten)]
    pages: Pages,

    /// Write an HdrHistogram interval log
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    hdr_log: Option<PathBuf>,

    /// Show no progress
    #[arg(long, short, help_heading = "Output")]
    quiet: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Subcommand {
    /// Tell whether new runs are worse than old ones of the same workload
    Compare {
        /// The JSON results to compare against
        #[arg(long, required = true, num_args = 1.., value_name = "FILE")]
        base: Vec<PathBuf>,

        /// The JSON results to judge
        #[arg(long, required = true, num_args = 1.., value_name = "FILE")]
        new: Vec<PathBuf>,

        /// How much worse a median may be
        #[arg(long, default_value = "10%", value_parser = units::fraction, value_name = "FRACTION")]
        tolerance: f64,

        #[command(flatten)]
        pages: Pages,
    },
    /// Show the JSON results of earlier runs
    Report {
        #[arg(required = true, value_name = "FILE")]
        results: Vec<PathBuf>,

        #[command(flatten)]
        pages: Pages,
    },
}

/// The reports for people, besides the terminal's.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Output")]
struct Pages {
    /// Write the summary as Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,

    /// Write one self-contained page with charts, in which several results are overlaid
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Write the chart of throughput and latency over time as an image, of the first result if there are several
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl Pages {
    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.markdown.iter().chain(&self.html).chain(&self.svg)
    }

    /// The summary gives way if a file has taken standard output.
    fn publish(&self, runs: &[Run], comparison: Option<&Document>, is_stdout_taken: bool) -> Result<()> {
        let joined = |render: fn(&Document) -> String| match comparison {
            Some(comparison) => render(comparison),
            None => runs.iter().map(|run| render(&run.report.summary())).collect::<Vec<_>>().join("\n"),
        };
        let text = joined(Document::text);
        // A reader that has gone away must not cost the files or the exit status.
        let _ = match is_stdout_taken || self.paths().any(|path| is_stdout(path)) {
            true => stderr().write_all(text.as_bytes()),
            false => stdout().write_all(text.as_bytes()),
        };
        self.markdown.iter().try_for_each(|path| write(path, &joined(Document::markdown)))?;
        self.html.iter().try_for_each(|path| write(path, &html::page(runs, comparison)))?;
        self.svg.iter().zip(runs).try_for_each(|(path, run)| write(path, &html::failover_chart(run)))
    }
}

impl Command {
    /// The `key=value` settings of the brokers that it is to start, if it starts any.
    pub fn local_settings(&mut self) -> Option<&mut Vec<String>> {
        self.options.local_settings()
    }

    /// Returns the exit status.
    pub fn run(self) -> Result<u8> {
        let outcome = match &self.subcommand {
            None => tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.measure()),
            Some(Subcommand::Compare { base, new, tolerance, pages }) => {
                let (base, new) = (load(base)?, load(new)?);
                let compared = report::compare(&base, &new, *tolerance).and_then(|(document, outcome)| {
                    pages.publish(&Run::all(base.iter().chain(&new)), Some(&document), false).map(|()| outcome)
                });
                audit_first(compared, new.iter().map(|(_, run)| run))
            }
            Some(Subcommand::Report { results, pages }) => {
                pages.publish(&Run::all(&load(results)?), None, false).map(|()| Outcome::Passed)
            }
        };
        match outcome {
            Err(error) if error.is::<Interrupted>() => {
                Progress::new(false).event(format_args!("{error}"));
                Ok(INTERRUPTED)
            }
            outcome => outcome.map(Outcome::exit_code),
        }
    }

    async fn measure(&self) -> Result<Outcome> {
        let (mut workload, warnings) = self.workload.resolve()?;
        self.options.draw_faults(&mut workload)?;
        self.thresholds.check(&workload)?;
        self.pages.paths().chain(&self.json).chain(&self.hdr_log).try_for_each(|path| check_writable(path))?;
        if self.hdr_log.as_deref().is_some_and(is_stdout) {
            bail!("--hdr-log needs a file");
        }
        let mut interrupt = Interrupt::catch()?;
        let (options, progress) = (&self.options, Progress::new(self.quiet));
        let plan = Plan { options, workload: &workload, interval_log: self.hdr_log.as_deref(), progress };
        let mut report = match self.sweep_p99 {
            None => run(plan, &mut interrupt).await?,
            Some(limit) => sweep::sweep(plan, limit, &mut interrupt).await?,
        };
        report.warnings.extend(warnings);
        self.thresholds.apply(&mut report);
        let published = self.pages.publish(&[Run::new(&report)], None, self.json.as_deref().is_some_and(is_stdout));
        let saved = self.json.iter().try_for_each(|path| write(path, &(serde_json::to_string(&report)? + "\n")));
        audit_first(saved.and(published).map(|()| report.outcome), [&report])
    }
}

/// An error that follows a failed audit is shown, but does not take its exit status.
fn audit_first<'a>(outcome: Result<Outcome>, runs: impl IntoIterator<Item = &'a Report>) -> Result<Outcome> {
    match outcome {
        Err(error) if runs.into_iter().any(|run| run.outcome == Outcome::AuditFailed) => {
            Progress::new(false).event(format_args!("error: a run failed its audit, and also: {error:#}"));
            Ok(Outcome::AuditFailed)
        }
        outcome => outcome,
    }
}

fn load(paths: &[PathBuf]) -> Result<Vec<(PathBuf, Report)>> {
    paths.iter().map(|path| Ok((path.clone(), Report::load(path)?))).collect()
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written = if is_stdout(path) { stdout().write_all(text.as_bytes()) } else { std::fs::write(path, text) };
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// So that a mistyped path is not found out after an hour of load.
fn check_writable(path: &Path) -> Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if path.is_dir() {
        bail!("cannot write {}: it is a directory", path.display());
    } else if !is_stdout(path) {
        let access = rustix::fs::access(if path.exists() { path } else { parent }, rustix::fs::Access::WRITE_OK);
        access.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
