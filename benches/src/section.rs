//! One benchmark's part of `docs/benchmarks.md`.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{Ratio, bars};

/// Tables and plots. They replace what stands between `<!-- NAME -->` and the next `<!-- end -->`,
/// where NAME is the running program's.
#[derive(Debug)]
pub struct Section {
    rounds: usize,
    text: String,
    bars: Vec<(String, Ratio)>,
}

fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("docs")
}

fn name() -> Result<String> {
    let program = std::env::current_exe()?;
    Ok(program.file_name().context("the program has no name")?.to_string_lossy().into())
}

fn machine() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let field = |name: &str| {
        let rest = processors.lines().find_map(|line| line.strip_prefix(name));
        rest.map(|rest| rest.trim_start_matches(['\t', ':', ' ']))
    };
    // A virtual machine's model name often hides the processor's generation.
    let family = field("cpu family").map(|it| format!("family {it}, ")).unwrap_or_default();
    let model = field("model name").unwrap_or(std::env::consts::ARCH);
    let best_set = dist_core::kernels::instruction_sets().pop().map_or("", |(name, _)| name);
    let cores = std::thread::available_parallelism()?.get();
    Ok(format!("{cores} core{} of {model} ({family}{best_set})", if cores == 1 { "" } else { "s" }))
}

impl Section {
    /// An empty section, for figures from this many rounds.
    pub fn new(rounds: usize) -> Self {
        Self { rounds, text: String::new(), bars: Vec::new() }
    }

    /// How many rounds to measure.
    pub fn rounds(&self) -> usize {
        self.rounds
    }

    /// Adds a paragraph.
    pub fn paragraph(&mut self, text: impl Display) {
        self.text += &format!("\n{text}\n");
    }

    /// Starts a table. Bars separate its `headings`.
    pub fn table(&mut self, headings: impl AsRef<str>) {
        let headings = headings.as_ref();
        self.paragraph(format!("| {headings} |\n|{}", "---|".repeat(headings.split('|').count())));
    }

    /// Adds a row to the table. Bars separate its `cells`.
    pub fn row(&mut self, cells: impl Display) {
        self.text += &format!("| {cells} |\n");
    }

    /// Keeps a ratio for [`Section::plot_bars`].
    pub fn bar(&mut self, label: impl Display, ratio: Ratio) {
        self.bars.push((label.to_string(), ratio));
    }

    /// Shows the ratios that have been kept.
    pub fn plot_bars(&mut self, caption: &str) -> Result<()> {
        self.plot(caption, &bars::svg(caption, &self.bars))
    }

    /// Shows the section's one plot.
    pub fn plot(&mut self, caption: &str, svg: &str) -> Result<()> {
        let path = format!("plots/{}.svg", name()?);
        self.paragraph(format!("![{caption}]({path})"));
        fs::write(docs().join(&path), svg).context(path)
    }

    /// Prints the section, and puts it in the page.
    pub fn publish(mut self) -> Result<()> {
        let rounds =
            if self.rounds == 1 { "One run".into() } else { format!("{} rounds", self.rounds) };
        self.paragraph(format!("{rounds}, on {}.", machine()?));
        println!("{}", self.text);
        let (path, start) = (docs().join("benchmarks.md"), format!("<!-- {} -->\n", name()?));
        let page = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        let lacks = |mark: &str| format!("{} lacks the line {mark}", path.display());
        let (before, rest) = page.split_once(&start).with_context(|| lacks(&start))?;
        let end = rest.find("<!-- end -->").with_context(|| lacks("<!-- end -->"))?;
        Ok(fs::write(&path, format!("{before}{start}{}\n{}", self.text, &rest[end..]))?)
    }
}
