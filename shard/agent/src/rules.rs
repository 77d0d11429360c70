//! Which files are followed, and how each is read.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};
use roundhouse_formats::config::{Followed, Size};
use roundhouse_formats::stored::tail::Format;

use crate::records::Cutter;

const RECORD_BYTES: u64 = 1 << 20;
/// A server's default limit.
const MESSAGE_BYTES_MAX: u64 = 16 << 20;
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// One component of a pattern.
pub enum Step {
    Exact(PathBuf),
    Wild(Pattern),
    /// `**`: any number of folders.
    Descend,
}

impl Step {
    fn new(text: &OsStr) -> Result<Self> {
        Ok(match text.to_str() {
            Some("**") => Self::Descend,
            Some(text) if text.contains(['*', '?', '[']) => Self::Wild(Pattern::new(text)?),
            _ => Self::Exact(text.into()),
        })
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        match self {
            Self::Exact(exact) => exact.as_os_str() == name,
            Self::Wild(pattern) => pattern.matches_with(&name.to_string_lossy(), AS_A_SHELL),
            Self::Descend => !name.as_encoded_bytes().starts_with(b"."),
        }
    }
}

/// One pattern. Its steps start at the root.
pub struct Rule {
    pub text: String,
    pub folders: Vec<Step>,
    pub name: Step,
    pub rotated_in: Option<PathBuf>,
    pub cutter: Cutter,
    exclude: Vec<Pattern>,
    category: String,
}

impl Rule {
    pub fn compile(files: &Followed) -> Result<Vec<Self>> {
        ensure!(!files.paths.0.is_empty(), "no file is named to follow");
        ensure!(!files.category.is_empty(), "the category is empty");
        ensure!(
            !fill(&files.category, "", "").contains(['{', '}']),
            "the category `{}` may hold only {{name}} and {{folder}} in braces",
            files.category
        );
        let cutter = Cutter::new(format(files)?)?;
        let not_a_pattern = |text: &str| format!("`{text}` is not a pattern of file names");
        let exclude = |text: &String| Pattern::new(text).with_context(|| not_a_pattern(text));
        let exclude = files.exclude.0.iter().map(exclude).collect::<Result<Vec<_>>>()?;
        let rule = |text: &String| {
            let mut steps = steps(text).with_context(|| not_a_pattern(text))?;
            let name = match steps.pop() {
                Some(Step::Descend) => {
                    steps.push(Step::Descend);
                    Step::new("*".as_ref())?
                }
                Some(name) if !Path::new(text).is_dir() => name,
                _ => bail!("`{text}` is a folder: name its files, as in '{text}/*.log'"),
            };
            Ok(Self {
                text: text.clone(),
                folders: steps,
                name,
                rotated_in: files.rotated_in.clone(),
                cutter: cutter.clone(),
                exclude: exclude.clone(),
                category: files.category.clone(),
            })
        };
        files.paths.0.iter().map(rule).collect()
    }

    /// A pattern with no slash is tried on the file's name, and any other on its whole path.
    pub fn excludes(&self, path: &Path) -> bool {
        self.exclude.iter().any(|pattern| {
            let name = path.file_name().filter(|_| !pattern.as_str().contains('/'));
            pattern.matches(&name.unwrap_or(path.as_os_str()).to_string_lossy())
        })
    }

    pub fn covers(&self, path: &Path) -> bool {
        fn walk(steps: &[Step], names: &[&OsStr]) -> bool {
            match (steps, names) {
                ([Step::Descend, rest @ ..], _) => {
                    (0..=names.len()).any(|at| walk(rest, &names[at..]))
                }
                ([step, steps @ ..], [name, names @ ..]) => {
                    step.matches(name) && walk(steps, names)
                }
                _ => steps.is_empty() && names.is_empty(),
            }
        }
        let mut names = Vec::from_iter(path.iter().skip(1));
        names.pop().is_some_and(|name| self.name.matches(name))
            && walk(&self.folders, &names)
            && !self.excludes(path)
    }

    pub fn category(&self, origin: &Path) -> String {
        let name = origin.file_stem().unwrap_or_default().to_string_lossy();
        let folder = origin.parent().and_then(Path::file_name).unwrap_or("root".as_ref());
        fill(&self.category, &name, &folder.to_string_lossy())
    }
}

fn fill(template: &str, name: &str, folder: &str) -> String {
    let pieces = template.split("{name}").map(|piece| piece.replace("{folder}", folder));
    Vec::from_iter(pieces).join(name)
}

fn steps(text: &str) -> Result<Vec<Step>> {
    ensure!(!text.is_empty(), "it is empty");
    let mut steps = Vec::new();
    if Path::new(text).is_relative() {
        let here = std::env::current_dir()?;
        steps.extend(here.iter().skip(1).map(|name| Step::Exact(name.into())));
    }
    for part in Path::new(text).components() {
        if let Component::Normal(_) | Component::ParentDir = part {
            steps.push(Step::new(part.as_os_str())?);
        }
    }
    Ok(steps)
}

fn format(files: &Followed) -> Result<Format> {
    let (start, others) = (&files.multiline_start, &files.multiline_continue);
    ensure!(start.is_none() || others.is_none(), "give one multi-line pattern, not both");
    let Size(bytes_max) = files.max_record.unwrap_or(Size(RECORD_BYTES));
    // Converting can turn one byte into three.
    let limit = if files.encoding.is_some() { MESSAGE_BYTES_MAX / 4 } else { MESSAGE_BYTES_MAX };
    ensure!(
        (16..=limit).contains(&bytes_max),
        "the longest record must be from 16 bytes to {} MiB",
        limit >> 20
    );
    Ok(Format {
        encoding: files.encoding.clone(),
        pattern: start.clone().or(others.clone()),
        marks_start: start.is_some(),
        bytes_max: bytes_max as u32,
    })
}
