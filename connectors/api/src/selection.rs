//! Which of a source's tables a pipeline follows, and the keys that the user gave them.

use globset::{GlobBuilder, GlobMatcher};

use crate::{Error, Result, TableName};

/// A glob over `namespace.table`. One without a dot is matched against the table's own name, in any namespace.
#[derive(Debug, Clone)]
pub struct TablePattern(GlobMatcher);

impl TablePattern {
    /// Compiles a glob.
    pub fn new(pattern: &str) -> Result<Self> {
        let glob = GlobBuilder::new(pattern).backslash_escape(true).build().map_err(|error| {
            Error::usage(format!("{pattern:?} is not a table pattern: {}", error.kind()))
                .remedy("write a name or a glob such as `public.*`, with a backslash before a literal * ? [ or {")
        })?;
        Ok(Self(glob.compile_matcher()))
    }

    /// Whether it matches that table.
    pub fn matches(&self, table: &TableName) -> bool {
        if self.as_str().contains('.') {
            self.0.is_match(format!("{}.{}", table.namespace, table.name))
        } else {
            self.0.is_match(&table.name)
        }
    }

    /// The glob as it was written.
    pub fn as_str(&self) -> &str {
        self.0.glob().glob()
    }
}

/// The tables to follow. The default is all of them, with the source's own keys.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    include: Vec<TablePattern>,
    exclude: Vec<TablePattern>,
    keys: Vec<(TablePattern, Vec<String>)>,
}

impl Selection {
    /// Tables that match any plain pattern (or all, if there is none) and no pattern that starts with `!`.
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self> {
        let mut selection = Self::default();
        for pattern in patterns {
            match pattern.as_ref().strip_prefix('!') {
                Some(pattern) => selection.exclude.push(TablePattern::new(pattern)?),
                None => selection.include.push(TablePattern::new(pattern.as_ref())?),
            }
        }
        Ok(selection)
    }

    /// Gives a key to the tables that match, unless an earlier call gave them one.
    pub fn add_key(&mut self, tables: TablePattern, columns: Vec<String>) {
        self.keys.push((tables, columns));
    }

    /// Whether that table is followed.
    pub fn includes(&self, table: &TableName) -> bool {
        (self.include.is_empty() || self.include.iter().any(|pattern| pattern.matches(table)))
            && !self.exclude.iter().any(|pattern| pattern.matches(table))
    }

    /// The plain patterns that match none of `tables`. They are probably misspelt.
    pub fn unmatched<'a>(&self, tables: impl Iterator<Item = &'a TableName> + Clone) -> Vec<&str> {
        let unmatched = self.include.iter().filter(|pattern| !tables.clone().any(|table| pattern.matches(table)));
        unmatched.map(TablePattern::as_str).collect()
    }

    /// The key that the user gave that table. An empty one says that it has no key.
    pub fn key(&self, table: &TableName) -> Option<&[String]> {
        self.keys.iter().find(|(pattern, _)| pattern.matches(table)).map(|(_, columns)| &columns[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exclusions_win_and_bare_names_match_in_any_namespace() {
        let selection = Selection::new(&["public.*", "orders", "!public.audit_*"]).unwrap();
        let included = |namespace, name| selection.includes(&TableName::new(namespace, name));
        assert!(included("public", "users") && included("sales", "orders") && included("public", "a/b"));
        assert!(!included("public", "audit_log") && !included("sales", "users"));
        assert!(Selection::new(&["!x"]).unwrap().includes(&TableName::new("a", "y")));
    }
}
