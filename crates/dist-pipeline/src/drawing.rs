//! A simulation's timeline, as text and as SVG.

use std::fmt::Write;

use crate::{Action, Pass, Simulation, Span};

/// Labelled text that would wrap into more bands than this is squeezed into one, without labels.
const MAX_BANDS: usize = 8;

impl Simulation {
    /// Draws the timeline as text, in lines of at most `columns` characters; fewer than 40 count
    /// as 40. An action shows its pass and micro-batch (`F3`), after its stage unless that is its
    /// rank; dots are idle time. A long step shows only `#` for busy time.
    pub fn to_text(&self, columns: usize) -> String {
        let name_width = format!("rank {}  ", self.spans.len().saturating_sub(1)).len();
        let room = columns.clamp(40, 1 << 12) - name_width;
        let stage_is_rank =
            |(rank, spans): (usize, &Vec<Span>)| spans.iter().all(|span| span.action.stage == rank);
        let stages_are_ranks = self.spans.iter().enumerate().all(stage_is_rank);
        let label = |action: Action| match stages_are_ranks {
            true => format!("{}{}", action.pass.letter(), action.micro_batch),
            false => action.to_string(),
        };
        let cell = self.all().map(|span| label(span.action).len() + 1).max().unwrap_or(1);
        let labelled_scale = cell as f64 / self.shortest();
        let labelled = self.duration * labelled_scale <= (MAX_BANDS * room) as f64;
        let scale = if labelled { labelled_scale } else { room as f64 / self.duration };
        let column = |time: f64| (time * scale).round() as usize;

        let row = |spans: &Vec<Span>| {
            let mut row = String::new();
            for span in spans {
                row += &".".repeat(column(span.start).saturating_sub(row.len()));
                let width = column(span.end).saturating_sub(row.len());
                row += &match width.checked_sub(1).filter(|_| labelled) {
                    Some(width) => format!("{:-<width$.width$} ", label(span.action)),
                    None => "#".repeat(width),
                };
            }
            format!("{row:.<width$}", width = column(self.duration))
        };
        let rows: Vec<String> = self.spans.iter().map(row).collect();
        let band_width = if labelled { room / cell * cell } else { room };
        let band = |start: usize| {
            let line = |(rank, row): (usize, &String)| {
                let part = row[start..row.len().min(start + band_width)].trim_end();
                format!("{:name_width$}{part}\n", format!("rank {rank}"))
            };
            rows.iter().enumerate().map(line).collect::<String>()
        };
        (0..column(self.duration)).step_by(band_width).map(band).collect::<Vec<_>>().join("\n")
    }

    /// The timeline as an SVG document: a row per rank, a colour per pass, and a paler shade for
    /// every other stage of a rank.
    pub fn to_svg(&self) -> String {
        const LEFT: f64 = 60.0;
        const ROW: usize = 26;
        let longest_label = self.all().map(|span| span.action.micro_batch).max().unwrap_or(0);
        let cell = 10.0 + 7.0 * longest_label.to_string().len() as f64;
        let length = (self.duration / self.shortest() * cell).clamp(720.0, 8000.0);
        let scale = if self.duration > 0.0 { length / self.duration } else { 0.0 };
        let (width, bottom) = (LEFT + length + 10.0, 10 + ROW * self.spans.len());

        let mut svg = Svg(format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{}\" \
             font-family=\"sans-serif\" font-size=\"12\">\n",
            bottom + 30
        ));
        svg.0 += "<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n";
        for (rank, spans) in self.spans.iter().enumerate() {
            let top = 10 + ROW * rank;
            svg.text(6.0, top + 16, "start", &format!("rank {rank}"));
            svg.rectangle(LEFT, top, length, ROW - 2, "#eee");
            let mut stages: Vec<_> = spans.iter().map(|span| span.action.stage).collect();
            stages.sort_unstable();
            stages.dedup();
            let mut drawn_to = 0.0;
            for &Span { action, start, end } in spans.iter().filter(|span| span.end > span.start) {
                // A box is at least a pixel wide, and hides those that would lie under it.
                let (left, width) = (LEFT + start * scale, ((end - start) * scale).max(1.0));
                if left + width < drawn_to + 0.5 {
                    continue;
                }
                drawn_to = left + width;
                let chunk = stages.partition_point(|&stage| stage < action.stage);
                svg.rectangle(
                    left,
                    top,
                    width - (width / 8.0).min(1.0),
                    ROW - 2,
                    shades(action.pass)[chunk % 2],
                );
                if width + 1.0 >= cell {
                    svg.text(
                        left + width / 2.0,
                        top + 16,
                        "middle",
                        &action.micro_batch.to_string(),
                    );
                }
            }
        }
        let mut left = LEFT;
        for pass in
            Pass::ALL.into_iter().filter(|&pass| self.all().any(|it| it.action.pass == pass))
        {
            let name = pass.to_string();
            svg.rectangle(left, bottom + 8, 12.0, 12, shades(pass)[0]);
            svg.text(left + 17.0, bottom + 18, "start", &name);
            left += 36.0 + 6.5 * name.len() as f64;
        }
        svg.text(LEFT + length, bottom + 18, "end", &format!("bubble {:.1}%", 100.0 * self.bubble));
        svg.0 + "</svg>\n"
    }

    fn all(&self) -> impl Iterator<Item = &Span> {
        self.spans.iter().flatten()
    }

    /// The shortest action that takes any time, or infinity.
    fn shortest(&self) -> f64 {
        let lengths = self.all().map(|span| span.end - span.start);
        lengths.filter(|&length| length > 0.0).fold(f64::INFINITY, f64::min)
    }
}

/// Colours that the colour-blind can tell apart.
fn shades(pass: Pass) -> [&'static str; 2] {
    match pass {
        Pass::Forward => ["#56b4e9", "#b3def5"],
        Pass::Backward => ["#e69f00", "#f5d48a"],
        Pass::BackwardInput => ["#cc79a7", "#e9c4d8"],
        Pass::BackwardWeights => ["#33b18f", "#a6ddce"],
    }
}

struct Svg(String);

impl Svg {
    fn rectangle(&mut self, x: f64, y: usize, width: f64, height: usize, fill: &str) {
        let place = format_args!(r#"x="{x:.1}" y="{y}" width="{width:.1}" height="{height}""#);
        _ = writeln!(self.0, r#"<rect {place} fill="{fill}"/>"#);
    }

    fn text(&mut self, x: f64, y: usize, anchor: &str, text: &str) {
        _ = writeln!(self.0, r#"<text x="{x:.1}" y="{y}" text-anchor="{anchor}">{text}</text>"#);
    }
}
