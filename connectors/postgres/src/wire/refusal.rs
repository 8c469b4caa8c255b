//! The server's error replies, and what each means for the pipeline.

use frazil_connector_api::{Error, ErrorKind};

use super::Fields;
use crate::config::Endpoint;

/// An `ErrorResponse`. Its detail field is left out, because that is where the server quotes rows.
#[derive(Debug, Clone, Default)]
pub(crate) struct Refusal {
    code: String,
    pub message: String,
    hint: Option<String>,
}

impl Refusal {
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const DUPLICATE_OBJECT: &str = "42710";
    pub const UNDEFINED_OBJECT: &str = "42704";
    pub const UNDEFINED_TABLE: &str = "42P01";
    pub const OBJECT_IN_USE: &str = "55006";
    pub const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub const LIMIT_EXCEEDED: &str = "53400";

    pub fn parse(body: &[u8]) -> Self {
        let mut refusal = Self::default();
        let mut fields = Fields(body);
        while let (Some(tag), Some(text)) = (fields.u8(), fields.string()) {
            let text = String::from_utf8_lossy(text).replace(char::is_control, " ");
            match tag {
                b'C' => refusal.code = text,
                b'M' => refusal.message = text,
                b'H' => refusal.hint = Some(text),
                _ => {}
            }
        }
        refusal
    }

    pub fn is(&self, code: &str) -> bool {
        self.code == code
    }

    fn kind(&self) -> ErrorKind {
        match (self.code.get(..2), self.code.as_str()) {
            // A broken connection, an operator's or a crash's shutdown, and too many connections.
            (Some("08" | "57"), _) | (_, "53300") => ErrorKind::Unavailable,
            // A deadlock or serialization failure, a lock timeout, and a table or column that has just gone.
            (Some("40"), _) | (_, Self::LOCK_NOT_AVAILABLE | Self::UNDEFINED_TABLE | "42703") => ErrorKind::Retry,
            _ => ErrorKind::Stop,
        }
    }

    /// The server will refuse the same record every time if the publication did not exist when it was written, or if
    /// its text cannot be turned into UTF-8. Only a new copy gets past that.
    pub fn in_the_log(self) -> Error {
        if [Self::UNDEFINED_OBJECT, "22021", "22P05"].contains(&self.code.as_str()) {
            return Error::gap(format!("the server cannot decode a part of its log: {}", self.message));
        }
        Error::from(self).within("cannot read the log")
    }

    pub fn at_login(self, endpoint: &Endpoint) -> Error {
        let remedy = match self.code.as_str() {
            "28P01" => "check the user and password in the source URL",
            "28000" => "check that the role exists and that pg_hba.conf admits it from this host, with or without TLS",
            "3D000" => "check the database name at the end of the source URL",
            "53300" => "raise max_connections or max_wal_senders on the server, or lower source.copy.connections",
            Self::INSUFFICIENT_PRIVILEGE => "give the role CONNECT on the database, and the REPLICATION attribute",
            _ => "look in the server's log, and try again when it accepts connections",
        };
        Error::new(self.kind(), format!("Postgres at {endpoint} refused the login: {}", self.message)).remedy(remedy)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let error =
            Self::new(refusal.kind(), format!("Postgres reports: {} (SQLSTATE {})", refusal.message, refusal.code));
        error.remedy(refusal.hint.unwrap_or_else(|| "the server's log has the details".into()))
    }
}
