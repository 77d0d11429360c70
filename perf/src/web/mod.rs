//! The pages: the live dashboard and the benchmark report. They share their styles and their charts,
//! and load nothing from elsewhere.

use crate::report::Report;

const STYLE: &str = include_str!("style.css");
const ELEMENTS: &str = include_str!("elements.js");
const CHART: &str = include_str!("chart.js");
const SCRIPT_TYPE: &str = "text/javascript; charset=utf-8";

/// The path, media type and text of each.
pub const DASHBOARD_FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard.html")),
    ("/dashboard/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/dashboard/style.css", "text/css; charset=utf-8", STYLE),
    ("/dashboard/elements.js", SCRIPT_TYPE, ELEMENTS),
    ("/dashboard/chart.js", SCRIPT_TYPE, CHART),
    ("/dashboard/dashboard.js", SCRIPT_TYPE, include_str!("dashboard.js")),
    ("/search.html", "text/html; charset=utf-8", include_str!("search.html")),
    ("/dashboard/search.css", "text/css; charset=utf-8", include_str!("search.css")),
    ("/dashboard/search.js", SCRIPT_TYPE, include_str!("search.js")),
];

impl Report {
    /// One file that needs no other.
    pub fn to_html(&self) -> String {
        format!(
            include_str!("report.html"),
            style = STYLE,
            icon = include_str!("icon.svg"),
            // With no `<` in it, no text in the report can end the script element.
            data = self.to_json().replace('<', r"\u003c"),
            script = [ELEMENTS, CHART, include_str!("report.js")].concat(),
        )
    }
}
