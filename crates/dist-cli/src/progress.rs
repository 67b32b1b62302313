//! Progress bars, which show on standard error if that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(crate) fn bar(template: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Takes how much is done and how much there is. The bar is there from the first call to the drop.
pub(crate) fn follow(template: &'static str) -> impl FnMut(u64, u64) {
    let mut shown = None;
    move |done, total| {
        let bar = shown.get_or_insert_with(|| bar(template, total));
        bar.set_length(total);
        bar.set_position(done);
    }
}

pub(crate) fn tokenizing() -> impl FnMut(u64, u64) {
    follow("tokenizing {bar:24} {bytes}/{total_bytes}  {eta} left")
}
