//! Ratios as bars from 1 on a logarithmic axis, each with a whisker from its least to its most.

use crate::Ratio;

/// The plot's frame and the height of a row, in pixels.
const LEFT: f64 = 270.0;
const RIGHT: f64 = 660.0;
const ROW: f64 = 22.0;

pub(crate) fn svg(caption: &str, bars: &[(String, Ratio)]) -> String {
    // The axis runs between powers of two.
    let least = bars.iter().fold(0.5, |least, (_, it)| it.least.min(least)).log2().floor();
    let most = bars.iter().fold(2.0, |most, (_, it)| it.most.max(most)).log2().ceil();
    let x = |ratio: f64| (LEFT + (RIGHT - LEFT) * (ratio.log2() - least) / (most - least)).round();
    let bottom = ROW * (bars.len() + 1) as f64;
    let line = |[x1, y1, x2, y2]: [f64; 4], colour: &str, width: u32| {
        format!(r#"<path d="M{x1} {y1}L{x2} {y2}" stroke="{colour}" stroke-width="{width}"/>"#)
    };
    let label = |x: f64, y: f64, anchor: &str, text: &str| {
        format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>"#)
    };

    let mut shapes = Vec::new();
    for tick in (least as i32..=most as i32).map(|power| 2f64.powi(power)) {
        let colour = if tick == 1.0 { "#555555" } else { "#e5e5e5" };
        shapes.push(line([x(tick), 6.0, x(tick), bottom], colour, 1));
        shapes.push(label(x(tick), bottom + 16.0, "middle", &tick.to_string()));
    }
    for (row, (name, ratio)) in (1..).zip(bars) {
        let y = ROW * f64::from(row);
        let colour = if ratio.median >= 1.0 { "#56b4e9" } else { "#e69f00" };
        shapes.push(line([x(1.0), y, x(ratio.median), y], colour, 14));
        shapes.push(line([x(ratio.least), y, x(ratio.most), y], "black", 1));
        shapes.push(label(LEFT - 10.0, y + 4.0, "end", name));
        shapes.push(label(RIGHT + 50.0, y + 4.0, "end", &format!("{:.2}", ratio.median)));
    }
    shapes.push(label(f64::midpoint(LEFT, RIGHT), bottom + 38.0, "middle", caption));
    let (height, shapes) = (bottom + 50.0, shapes.join("\n"));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="13">
<rect width="720" height="{height}" fill="white"/>
{shapes}
</svg>
"#
    )
}
