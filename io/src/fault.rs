//! What can go wrong with a data folder. Each fault reads as one line that names the file.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is damaged at offset {offset}: {cause}", path.display())]
    Damaged { path: PathBuf, offset: u64, cause: String },
    /// The folder as a whole cannot be used.
    #[error("{0}")]
    Unusable(String),
}

impl Fault {
    pub fn damaged(path: &Path, offset: u64, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), offset, cause: cause.to_string() }
    }

    /// The line to stop with. Damage, and only damage, comes with the way to learn more.
    pub fn with_advice(&self) -> String {
        match self {
            Self::Damaged { .. } => {
                format!("{self}; `roundhouse check` looks for more damage")
            }
            _ => self.to_string(),
        }
    }
}

/// Says what was being done to which file when an I/O call failed.
pub trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, Fault>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, Fault> {
        self.map_err(|cause| Fault::Io { action, path: path.into(), cause })
    }
}
