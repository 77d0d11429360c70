//! Reading lines from a terminal, with history and completion.

use std::io::{self, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Context, Helper};

const HISTORY_FILE: &str = ".roundhouse_history";
const HISTORY_ENTRIES: usize = 1000;

pub enum Typed {
    Line(String),
    Interrupt,
    End,
}

/// Gives the words that a word such as `box.sp` may become.
struct Words<F>(F);

impl<F: Fn(&str) -> Vec<String>> Completer for Words<F> {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        at: usize,
        _: &Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || "_.:".contains(c);
        let start = line[..at].trim_end_matches(is_in_word).len();
        let mut words = self.0(&line[start..at]);
        words.retain(|word| !word.contains(char::is_control));
        Ok((start, words))
    }
}

impl<F> rustyline::hint::Hinter for Words<F> {
    type Hint = String;
}
impl<F> rustyline::highlight::Highlighter for Words<F> {}
impl<F> rustyline::validate::Validator for Words<F> {}
impl<F: Fn(&str) -> Vec<String>> Helper for Words<F> {}

pub struct Editor<F: Fn(&str) -> Vec<String>> {
    lines: rustyline::Editor<Words<F>, FileHistory>,
    history: Option<PathBuf>,
}

impl<F: Fn(&str) -> Vec<String>> Editor<F> {
    pub fn new(complete: F) -> io::Result<Self> {
        let config = Config::builder().completion_type(CompletionType::List);
        let config = config.max_history_size(HISTORY_ENTRIES).map_err(io::Error::other)?;
        let mut lines = rustyline::Editor::with_config(config.build()).map_err(io::Error::other)?;
        lines.set_helper(Some(Words(complete)));
        let home = std::env::home_dir().filter(|_| io::stdin().is_terminal());
        let mut editor = Self { lines, history: home.map(|home| home.join(HISTORY_FILE)) };
        editor.with_history(|lines, path| {
            if !path.is_file() {
                return Ok(());
            }
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
            lines.load_history(path)
        });
        Ok(editor)
    }

    pub fn read(&mut self, prompt: &str) -> io::Result<Typed> {
        match self.lines.readline(prompt) {
            Ok(line) => Ok(Typed::Line(line)),
            Err(ReadlineError::Interrupted) => Ok(Typed::Interrupt),
            Err(ReadlineError::Eof) => Ok(Typed::End),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    /// Adds a whole statement to the history, unless it may hold a password.
    pub fn remember(&mut self, statement: &str) {
        if !may_hold_password(statement) && self.lines.add_history_entry(statement).is_ok() {
            // The library gives a new file the mode 0600.
            self.with_history(|lines, path| lines.append_history(path));
        }
    }

    /// A console is still of use where its history cannot be kept.
    fn with_history(
        &mut self,
        work: impl FnOnce(&mut rustyline::Editor<Words<F>, FileHistory>, &Path) -> rustyline::Result<()>,
    ) {
        if let Some(path) = &self.history
            && let Err(error) = work(&mut self.lines, path)
        {
            eprintln!("cannot keep a history in {}: {error}", path.display());
            self.history = None;
        }
    }
}

fn may_hold_password(statement: &str) -> bool {
    let text = statement.to_lowercase();
    let has_login =
        |word: &str| word.rsplit_once('@').is_some_and(|(login, _)| login.contains(':'));
    ["passw", "secret", "identified"].iter().any(|sign| text.contains(sign))
        || text.split(['\'', '"', '[']).any(has_login)
}

#[cfg(test)]
mod tests {
    use super::may_hold_password;

    #[test]
    fn passwords_are_recognised() {
        for statement in [
            "box.schema.user.passwd('ann', 'x')",
            "box.schema.user.create('ann', {\nPassword = 'x'})",
            "net.connect('ann:x y@localhost:3301')",
            "console.connect[[ann:x@3301]]",
        ] {
            assert!(may_hold_password(statement), "{statement}");
        }
        assert!(!may_hold_password("box.space.users:insert{1, 'ann@example.org'}"));
    }
}
