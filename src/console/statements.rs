//! Cutting input into statements.

use roundhouse_lua::mlua::{Error, Lua};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Language {
    Lua,
    Sql,
}

/// Lines that are not a whole statement yet.
pub struct Statements {
    pub language: Language,
    /// If it is not empty, only this ends a statement.
    pub delimiter: String,
    text: String,
    /// It only compiles, to tell whether more must follow.
    lua: Lua,
    sql: SqlScanner,
}

impl Statements {
    pub fn new(language: Language) -> Self {
        let (delimiter, text, sql) = Default::default();
        Self { language, delimiter, text, lua: Lua::new(), sql }
    }

    pub fn pending_bytes(&self) -> usize {
        self.text.len()
    }

    /// Returns the statements that this line ends.
    pub fn add(&mut self, line: &str) -> Vec<String> {
        if self.delimiter.is_empty() && self.language == Language::Sql {
            return self.add_sql(line);
        }
        let last = line.trim_end().strip_suffix(&self.delimiter);
        let is_delimited = !self.delimiter.is_empty();
        self.text.push_str(last.filter(|_| is_delimited).unwrap_or(line));
        if if is_delimited { last.is_some() } else { !self.is_unfinished_lua() } {
            return self.take().into_iter().collect();
        }
        self.text.push('\n');
        Vec::new()
    }

    /// Gives up what is pending, unless it is blank.
    pub fn take(&mut self) -> Option<String> {
        let (text, sql) = (std::mem::take(&mut self.text), std::mem::take(&mut self.sql));
        let is_scanned = self.language == Language::Sql && self.delimiter.is_empty();
        (if is_scanned { sql.has_code } else { !text.trim().is_empty() }).then_some(text)
    }

    fn is_unfinished_lua(&self) -> bool {
        let compile = |text: &str| self.lua.load(text).into_function();
        matches!(compile(&self.text), Err(Error::SyntaxError { incomplete_input: true, .. }))
            && compile(&format!("return {}", self.text)).is_err()
    }

    fn add_sql(&mut self, line: &str) -> Vec<String> {
        let (line, mut whole) = (format!("{line}\n"), Vec::new());
        let mut rest = line.as_str();
        while let Some(at) = self.sql.find_end(rest) {
            self.text.push_str(&rest[..at]);
            whole.extend(self.take());
            rest = &rest[at + 1..];
        }
        if self.sql.has_code || self.sql.closer.is_some() {
            self.text.push_str(rest);
        } else {
            self.text.clear();
        }
        whole
    }
}

#[derive(Default)]
struct SqlScanner {
    /// What ends the quotation or comment that the text is in.
    closer: Option<&'static str>,
    has_code: bool,
}

impl SqlScanner {
    /// Finds a semicolon outside quotations and comments.
    fn find_end(&mut self, text: &str) -> Option<usize> {
        const COMMENTS: [(&str, &str); 2] = [("--", "\n"), ("/*", "*/")];
        const QUOTES: [(&str, &str); 2] = [("'", "'"), ("\"", "\"")];
        let mut rest = text;
        loop {
            if let Some(closer) = self.closer {
                rest = rest.split_once(closer)?.1;
                self.closer = None;
            }
            let first = rest.chars().next()?;
            if first == ';' {
                return Some(text.len() - rest.len());
            }
            let opened = |pairs: [(&'static str, &'static str); 2]| {
                pairs.into_iter().find(|(opener, _)| rest.starts_with(opener))
            };
            self.has_code |= opened(COMMENTS).is_none() && !first.is_whitespace();
            let pair = opened(COMMENTS).or(opened(QUOTES));
            self.closer = pair.map(|(_, closer)| closer);
            rest = &rest[pair.map_or(first.len_utf8(), |(opener, _)| opener.len())..];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sql_is_cut_only_at_bare_semicolons() {
        let pieces = ["a", " é ", "\n", "';'", "'\n--'", "\";'\"", "/* ;'\n*/", "-- ;'\n", "''"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut statement = |_| {
                let middle: String = (0..6).filter_map(|_| random.choice(pieces)).collect();
                format!("x{middle}y")
            };
            let wanted: Vec<_> = (0..3).map(&mut statement).collect();
            let mut statements = Statements::new(Language::Sql);
            let input = format!("{}; -- end", wanted.join(";"));
            let found: Vec<_> = input.lines().flat_map(|line| statements.add(line)).collect();
            assert_eq!((found, statements.take()), (wanted, None));
        }
    }
}
