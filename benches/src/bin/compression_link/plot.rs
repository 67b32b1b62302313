//! The curves as a small SVG.

use std::fmt::{Error, Write};

use crate::{Curve, METHODS, TARGET_LOSS};

const COLOURS: [&str; METHODS.len()] = ["#000000", "#0072b2"];
/// The plot's frame, in pixels.
const LEFT: f64 = 60.0;
const RIGHT: f64 = 620.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = 310.0;
const SECONDS_PER_TICK: f64 = 20.0;

pub(crate) fn svg(curves: &[Curve]) -> Result<String, Error> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let ticks = (points().fold(1.0, |end, point| point.0.max(end)) / SECONDS_PER_TICK).ceil();
    // The range of the loss, in tenths.
    let least = (10.0 * points().fold(TARGET_LOSS, |least, point| point.1.min(least))).floor();
    let most = (10.0 * points().fold(TARGET_LOSS, |most, point| point.1.max(most))).ceil();
    let x = |seconds: f64| LEFT + (RIGHT - LEFT) * seconds / (ticks * SECONDS_PER_TICK);
    let y = |loss: f64| BOTTOM - (BOTTOM - TOP) * (10.0 * loss - least) / (most - least).max(1.0);

    let (mut shapes, mut labels) = (String::new(), String::new());
    let mut line = |style: &str, points: &[(f64, f64)]| {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        writeln!(shapes, r#"<polyline {style} points="{}"/>"#, points.join(" "))
    };
    let mut label = |x: f64, y: f64, anchor: &str, text: &str| {
        writeln!(labels, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
    };
    for loss in (least as u32..=most as u32).map(|tenths| f64::from(tenths) / 10.0) {
        let target = r##"stroke="#555555" stroke-dasharray="4 4""##;
        let style = if loss == TARGET_LOSS { target } else { r##"stroke="#e5e5e5""## };
        line(style, &[(LEFT, y(loss)), (RIGHT, y(loss))])?;
        label(LEFT - 8.0, y(loss) + 4.0, "end", &format!("{loss:.1}"))?;
    }
    for seconds in (0..=ticks as u32).map(|tick| f64::from(tick) * SECONDS_PER_TICK) {
        line(r##"stroke="#e5e5e5""##, &[(x(seconds), TOP), (x(seconds), BOTTOM)])?;
        label(x(seconds), BOTTOM + 18.0, "middle", &seconds.to_string())?;
    }
    let caption = "validation loss against seconds of training, over 100 Mbit/s";
    label(f64::midpoint(LEFT, RIGHT), BOTTOM + 40.0, "middle", caption)?;
    for ((curve, colour), row) in curves.iter().zip(COLOURS).zip(1..) {
        let style = format!(r#"stroke="{colour}" stroke-width="2""#);
        let placed: Vec<_> = curve.points.iter().map(|&(time, loss)| (x(time), y(loss))).collect();
        line(&style, &placed)?;
        let height = TOP + 18.0 * f64::from(row);
        line(&style, &[(RIGHT - 130.0, height), (RIGHT - 105.0, height)])?;
        label(RIGHT - 98.0, height + 4.0, "start", curve.method)?;
    }
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="360" viewBox="0 0 640 360">
<rect width="640" height="360" fill="white"/>
<g fill="none">
{shapes}</g>
<g font-family="sans-serif" font-size="13">
{labels}</g>
</svg>
"#
    ))
}
