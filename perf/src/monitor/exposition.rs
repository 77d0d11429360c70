//! Readings in Prometheus's text format.

use std::fmt;

use super::readings::{Family, Kind, Readings, Value};

/// Each decade from 10 us to 10 s is cut at 1, 2.5 and 5.
fn time_limits_ns() -> impl Iterator<Item = u64> {
    let decades = (3..9).map(|power| 10u64.pow(power));
    decades.flat_map(|tenth| [10 * tenth, 25 * tenth, 50 * tenth]).chain([10_000_000_000])
}

/// From 64 bytes to 16 MiB.
fn size_limits() -> impl Iterator<Item = u64> {
    (3..=12).map(|power| 4u64.pow(power))
}

impl fmt::Display for Readings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (family, series) in self.0.values() {
            let Family { name, help, .. } = family;
            let (kind, limits) = match family.kind {
                Kind::Counter => ("counter", Vec::new()),
                Kind::Gauge | Kind::Attribute => ("gauge", Vec::new()),
                Kind::Times => ("histogram", time_limits_ns().collect()),
                Kind::Sizes => ("histogram", size_limits().collect()),
            };
            writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for (labels, Value { number, distribution }) in series {
                let pairs = Vec::from_iter(family.labels.iter().zip(labels).map(pair));
                let labels = if pairs.is_empty() { String::new() } else { braced(&pairs) };
                if limits.is_empty() {
                    writeln!(out, "{name}{labels} {number}")?;
                    continue;
                }
                let (count, divisor) = (distribution.count(), family.divisor());
                let finite = limits.iter().map(|&limit| {
                    ((limit as f64 / divisor).to_string(), distribution.count_up_to(limit))
                });
                for (limit, count) in finite.chain([("+Inf".into(), count)]) {
                    let labels = braced(&[&pairs[..], &[pair((&"le", &limit))]].concat());
                    writeln!(out, "{name}_bucket{labels} {count}")?;
                }
                writeln!(out, "{name}_sum{labels} {}", distribution.sum() / divisor)?;
                writeln!(out, "{name}_count{labels} {count}")?;
            }
        }
        Ok(())
    }
}

fn pair((label, value): (&&str, &String)) -> String {
    let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{label}=\"{escaped}\"")
}

fn braced(pairs: &[String]) -> String {
    format!("{{{}}}", pairs.join(","))
}
