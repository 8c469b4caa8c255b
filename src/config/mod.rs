//! The pipeline document: its keys, their defaults, and what they mean together.

mod load;
mod secret;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use frazil_connector_api::{Error, Result, Selection, TableName, TablePattern};
use serde::Deserialize;

pub use self::load::Draft;
pub use self::secret::{Secrets, SourceUrl, redact};

/// Below this, the writer's files would be too small to be of use.
const MIN_MEMORY_BYTES: usize = 64 << 20;
const MAX_NAME_CHARS: usize = 64;

/// Everything about one pipeline. Make one with [`Draft`].
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a pipeline document with `source` and `lake`")]
#[non_exhaustive]
pub struct Document {
    /// Names the pipeline's own tables and its slot. By default, the database's or file's name.
    pub name: Option<String>,
    /// Where changes come from.
    pub source: SourceSection,
    /// Where tables go.
    pub lake: LakeSection,
    /// When changes are committed.
    #[serde(default)]
    pub checkpoint: CheckpointSection,
    /// The budget for anonymous memory, in bytes.
    #[serde(default = "default_memory", deserialize_with = "values::bytes")]
    pub memory: usize,
    /// Holds the key index and spilled data. Safe to lose. By default, `.cache` in the lake's folder.
    pub cache_dir: Option<PathBuf>,
    /// Options for every table.
    #[serde(default)]
    pub defaults: TableOptions,
    /// Options for the tables that match. For each option, the first entry that sets it wins.
    #[serde(default)]
    pub tables: Vec<TableOptions>,
}

fn default_memory() -> usize {
    512 << 20
}

/// The `source` section.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a section with a `url`")]
#[non_exhaustive]
pub struct SourceSection {
    /// A database URL, or the path of a change file, folder or glob.
    pub url: SourceUrl,
    /// Globs of tables to follow, and with `!` in front, to leave out.
    #[serde(default, deserialize_with = "values::names")]
    pub tables: Vec<String>,
    /// What to do when the log no longer leads on from the lake.
    #[serde(default)]
    pub on_gap: OnGap,
    /// Limits on the copy.
    #[serde(default)]
    pub copy: CopySection,
    /// The Postgres replication slot, in place of one named after the pipeline.
    pub slot: Option<String>,
}

/// The values of `source.on_gap`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnGap {
    /// Stop and say so.
    #[default]
    Fail,
    /// Copy the affected tables again.
    Recopy,
}

/// The `source.copy` section.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a section of keys")]
#[non_exhaustive]
pub struct CopySection {
    /// How many chunks are read at once.
    pub connections: usize,
}

impl Default for CopySection {
    fn default() -> Self {
        Self { connections: 4 }
    }
}

/// The `lake` section.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a section with a `path`")]
#[non_exhaustive]
pub struct LakeSection {
    /// The folder that holds `catalog.db` and the tables.
    pub path: PathBuf,
}

/// The `checkpoint` section.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a section of keys")]
#[non_exhaustive]
pub struct CheckpointSection {
    /// The time between checkpoints while tables change.
    #[serde(deserialize_with = "values::duration")]
    pub interval: Duration,
    /// The time between seals while they do not.
    #[serde(deserialize_with = "values::duration")]
    pub idle_interval: Duration,
}

impl Default for CheckpointSection {
    fn default() -> Self {
        Self { interval: Duration::from_secs(10), idle_interval: Duration::from_secs(60) }
    }
}

/// The `defaults` section, or an entry of `tables`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a section of table options")]
#[non_exhaustive]
pub struct TableOptions {
    /// The tables that an entry applies to.
    #[serde(rename = "match", deserialize_with = "values::pattern")]
    pub pattern: Option<TablePattern>,
    /// The key's columns. By default, the source's own key.
    #[serde(deserialize_with = "values::key")]
    pub key: Option<Vec<String>>,
    /// What to do with a value that its column cannot hold.
    pub on_bad_value: Option<OnBadValue>,
}

/// The values of `on_bad_value`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnBadValue {
    /// Store NULL, and record the value in the pipeline's dead-letter table.
    #[default]
    DeadLetter,
    /// Stop and say so.
    Fail,
}

fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '-'
}

impl Document {
    /// The pipeline's name, given the source's own.
    pub fn name_or(&self, source_name: &str) -> String {
        let derived =
            || source_name.chars().take(MAX_NAME_CHARS).map(|c| if is_name_char(c) { c } else { '_' }).collect();
        self.name.clone().unwrap_or_else(derived)
    }

    /// The tables to follow, with the keys given to them.
    pub fn selection(&self) -> Result<Selection> {
        let mut selection = Selection::new(&self.source.tables)?;
        let all = TablePattern::new("*")?;
        for options in self.tables.iter().chain([&self.defaults]) {
            if let Some(key) = &options.key {
                selection.add_key(options.pattern.as_ref().unwrap_or(&all).clone(), key.clone());
            }
        }
        Ok(selection)
    }

    /// That table's `on_bad_value`.
    pub fn on_bad_value(&self, table: &TableName) -> OnBadValue {
        let applies = |options: &&TableOptions| options.pattern.as_ref().is_none_or(|pattern| pattern.matches(table));
        let mut entries = self.tables.iter().chain([&self.defaults]).filter(applies);
        entries.find_map(|options| options.on_bad_value).unwrap_or_default()
    }

    /// What the types of the keys cannot say. Fails with the key's path.
    fn validate(&self) -> Result<(), (String, Error)> {
        let wrong = |path: &str, cause: &str, remedy: &str| Err((path.to_owned(), Error::usage(cause).remedy(remedy)));
        let is_name =
            |name: &str| (1..=MAX_NAME_CHARS).contains(&name.chars().count()) && name.chars().all(is_name_char);
        if self.name.as_deref().is_some_and(|name| !is_name(name)) {
            return wrong("name", "it cannot name a table", "use up to 64 letters, digits, underscores and hyphens");
        }
        if self.memory < MIN_MEMORY_BYTES {
            return wrong("memory", "it is too small", "give at least 64MiB");
        }
        if !(1..=64).contains(&self.source.copy.connections) {
            return wrong("source.copy.connections", "it is out of range", "give a number from 1 to 64");
        }
        if self.source.url.is_empty() {
            return wrong("source.url", "it is empty", "give a postgres:// URL or the path of a change file");
        }
        for (path, folder) in [("lake.path", Some(&self.lake.path)), ("cache_dir", self.cache_dir.as_ref())] {
            if folder.is_some_and(|folder| folder.as_os_str().is_empty()) {
                return wrong(path, "it is empty", "give a folder");
            }
            if folder.is_some_and(|folder| folder.to_string_lossy().contains("://")) {
                return wrong(path, "it is a URL", "give a folder on this machine; the source comes before the lake");
            }
            if folder.is_some_and(|folder| folder.to_string_lossy().contains(secret::OPENING)) {
                return wrong(path, "a secret here would be written to the lake", "use secrets in source.url only");
            }
        }
        if self.defaults.pattern.is_some() {
            return wrong("defaults.match", "defaults apply to every table", "move this entry under `tables`");
        }
        if let Some(index) = self.tables.iter().position(|options| options.pattern.is_none()) {
            return wrong(
                &format!("tables[{index}]"),
                "it has no `match`",
                "name its tables, as in `match: public.orders`",
            );
        }
        self.selection().map(drop).map_err(|error| ("source.tables".to_owned(), error))
    }
}
