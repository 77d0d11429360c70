//! Results as text that is safe to send to a terminal.

use std::fmt::Write;

use roundhouse_formats::msgpack::Value;

use crate::table::{table, widths};

/// A result is a text, or rows of texts with the headings first.
pub fn result(value: &Value, is_json: bool) -> String {
    let Some(rows) = value.as_array() else {
        return escaped(value.as_slice().unwrap_or_default(), is_json, &['\n']) + "\n";
    };
    let cell = |cell: &Value| escaped(cell.as_slice().unwrap_or_default(), false, &[]);
    let row = |row: &Value| row.as_array().into_iter().flatten().map(cell).collect();
    let mut rows: Vec<Vec<String>> = rows.iter().map(row).collect();
    let count = rows.len().saturating_sub(1);
    rows.insert(rows.len().min(1), widths(&rows).iter().map(|width| "-".repeat(*width)).collect());
    format!("{}({count} row{})\n", table(rows), if count == 1 { "" } else { "s" })
}

/// Spells out bytes that are not UTF-8, and characters that steer a terminal, except `kept`.
pub fn escaped(bytes: &[u8], is_json: bool, kept: &[char]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            let turns_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if kept.contains(&c) || !(c.is_control() || turns_text) {
                text.push(c);
            } else if is_json {
                _ = write!(text, "\\u{:04x}", u32::from(c));
            } else {
                text.extend(c.escape_default());
            }
        }
        for byte in chunk.invalid() {
            _ = write!(text, "{}{byte:02x}", if is_json { "\\u00" } else { "\\x" });
        }
    }
    text
}
