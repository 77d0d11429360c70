//! Text in columns.

use unicode_width::UnicodeWidthStr;

/// A wider cell pushes the rest of its own row aside, rather than padding every other row.
const COLUMN_WIDTH_MAX: usize = 100;

pub fn widths(rows: &[Vec<String>]) -> Vec<usize> {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.width().clamp(*width, COLUMN_WIDTH_MAX);
        }
    }
    widths
}

pub fn table(rows: Vec<Vec<String>>) -> String {
    let widths = widths(&rows);
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| {
            format!("{cell}{}  ", " ".repeat(width.saturating_sub(cell.width())))
        });
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
