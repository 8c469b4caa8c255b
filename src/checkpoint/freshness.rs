//! For readers: which seal speaks for a table.

use std::collections::HashMap;

use frazil_connector_api::Result;
use uuid::Uuid;

use super::{find_pipeline, seal};
use crate::lake::records::{Owner, Record, Seal};
use crate::lake::{Lake, Table};

/// A seal and its members.
type Listing = (Seal, HashMap<Uuid, u64>);

/// Reads each pipeline's last seal once.
pub(crate) struct Freshness<'a> {
    lake: &'a Lake,
    seals: HashMap<String, Option<Listing>>,
}

impl<'a> Freshness<'a> {
    pub fn new(lake: &'a Lake) -> Self {
        Self { lake, seals: HashMap::new() }
    }

    /// The last seal of the table's pipeline, and whether it lists the table.
    pub async fn seal_of(&mut self, table: &Table) -> Result<Option<(Seal, bool)>> {
        let Some(Owner { name, .. }) = Owner::read(table)? else { return Ok(None) };
        if !self.seals.contains_key(&name) {
            let last = self.last_seal(&name).await?;
            self.seals.insert(name.clone(), last);
        }
        Ok(self.seals[&name]
            .as_ref()
            .map(|(seal, members)| (seal.clone(), members.contains_key(&table.metadata().uuid()))))
    }

    async fn last_seal(&self, pipeline: &str) -> Result<Option<Listing>> {
        let Some((_, seals)) = find_pipeline(self.lake, pipeline).await? else { return Ok(None) };
        let Some(seal) = Seal::read(&seals)? else { return Ok(None) };
        Ok(seal::members(self.lake.storage(), &seals, &seal).await?.map(|members| (seal, members)))
    }
}
