//! A report's sections as tables for a terminal.

use std::fmt;

use crate::report::{Named, Section, Series, Unit};

impl Unit {
    /// The value to three digits, with the prefix that suits it.
    pub fn show(self, value: f64) -> String {
        let scales: &[(f64, &str)] = match self {
            Self::PerSecond => &[(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
            Self::BytesPerSecond => {
                &[(1e9, " GB/s"), (1e6, " MB/s"), (1e3, " kB/s"), (1.0, " B/s")]
            }
            Self::Seconds => &[(1.0, " s"), (1e-3, " ms"), (1e-6, " us"), (1e-9, " ns")],
            Self::Bytes => &[(1e9, " GB"), (1e6, " MB"), (1e3, " kB"), (1.0, " B")],
            Self::Share => return format!("{:.1}%", value * 100.0),
            Self::Count => return format!("{value:.0}"),
        };
        let fitting = scales.iter().find(|(scale, _)| value.abs() >= *scale);
        let (scale, suffix) = fitting.unwrap_or(&scales[scales.len() - 1]);
        let scaled = value / scale;
        let decimals = usize::from(scaled.abs() < 99.95) + usize::from(scaled.abs() < 9.995);
        format!("{scaled:.decimals$}{suffix}")
    }
}

impl Section {
    pub fn title(&self) -> String {
        let parameters: Vec<_> =
            self.parameters.iter().map(|(name, value)| format!("{name} {value}")).collect();
        format!("{} ({})", self.workload, parameters.join(", "))
    }

    /// The heading, a line for each subject and a line for each comparison.
    fn cells(&self) -> Vec<Vec<String>> {
        let mut columns = Named::default();
        for (name, _) in self.subjects.iter().flat_map(|(_, metrics)| metrics.iter()) {
            columns.get_or_insert_with(name, || ());
        }
        let line = |label: String, cell: &dyn Fn(&str) -> Option<String>| -> Vec<String> {
            let cells = columns.iter().map(|(name, ())| cell(name).unwrap_or_default());
            std::iter::once(label).chain(cells).collect()
        };
        let mut lines = vec![line(String::new(), &|name| Some(name.replace('_', " ")))];
        for (subject, metrics) in self.subjects.iter() {
            let show = |series: &Series| series.unit.show(series.median);
            lines.push(line(subject.to_owned(), &|name| metrics.get(name).map(show)));
        }
        let mut subjects = self.subjects.iter();
        let first = subjects.next().map_or("", |(subject, _)| subject);
        for (subject, metrics) in subjects {
            if metrics.iter().any(|(_, series)| series.ratio.is_some()) {
                let ratio = |name: &str| Some(format!("{:.2}x", metrics.get(name)?.ratio?));
                lines.push(line(format!("{first} / {subject}"), &ratio));
            }
        }
        lines
    }
}

impl fmt::Display for Section {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_table(out, &self.title(), &self.cells(), &self.notes)
    }
}

/// The first column is aligned left, and the others right.
pub(crate) fn write_table(
    out: &mut fmt::Formatter<'_>,
    title: &str,
    lines: &[Vec<String>],
    notes: &[String],
) -> fmt::Result {
    writeln!(out, "{title}")?;
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    for line in lines {
        let mut text = format!("  {:1$}", line[0], width(0));
        for (column, cell) in line.iter().enumerate().skip(1) {
            text += &format!("  {cell:>0$}", width(column));
        }
        writeln!(out, "{}", text.trim_end())?;
    }
    notes.iter().try_for_each(|note| writeln!(out, "  {note}"))
}
