//! Fills unchanged cells from the stored versions of their rows.
//!
//! Such cells are the large ones, so a few bytes of changes can stand for gigabytes of values. They are never all in
//! memory: the rows are written in the order of their stored versions, while each old file is read.

use std::collections::BTreeMap;
use std::sync::Arc;

use frazil_connector_api::{Error, Result};
use futures::TryStreamExt;

use super::DataFiles;
use super::fold::{Folded, Row, no_earlier_version};
use crate::reader::{FileRef, Projection, Rows, read_file};

/// For each file, its rows that are needed and the row that needs each.
type Needs = BTreeMap<Arc<str>, (FileRef, BTreeMap<u32, Row>)>;

pub(super) async fn complete(files: &mut DataFiles, folded: &Arc<Folded>) -> Result<()> {
    if folded.incomplete.is_empty() {
        return Ok(());
    }
    let context = files.context.clone();
    let fields = files.mapping.schema.as_struct().fields();
    let projection =
        Arc::new(Projection::new(folded.stored_columns().into_iter().map(|at| fields[at].clone()).collect())?);
    for (file, rows) in context.workers.run(locator(files, folded.clone())).await?.into_values() {
        let wanted = rows.keys().collect();
        let mut stored = read_file(&context.storage, &context.workers, &file, &projection, Rows::Only(&wanted)).await?;
        let mut rows = rows.into_values();
        while let Some(stored) = stored.try_next().await? {
            let (rows, folded): (Vec<_>, _) = (rows.by_ref().take(stored.num_rows()).collect(), folded.clone());
            files.write(move || folded.gather(&rows, Some(&stored))).await?;
        }
        if rows.len() > 0 {
            return Err(Error::bug(format!("{} has fewer rows than the key index says", file.location)));
        }
    }
    Ok(())
}

fn locator(files: &DataFiles, folded: Arc<Folded>) -> impl FnOnce() -> Result<Needs> + use<> {
    let (resolver, segment, mapping) = (files.target.index.resolver(None), files.segment, files.mapping.clone());
    move || {
        let mut needs = Needs::new();
        let places = resolver.locate(segment, folded.incomplete.iter().map(|(hash, _)| *hash));
        for (place, (_, row)) in places.into_iter().zip(&folded.incomplete) {
            let (file, stored_row) = place.ok_or_else(|| no_earlier_version(&mapping))?;
            needs
                .entry(file.location.clone())
                .or_insert_with(|| (file.clone(), BTreeMap::new()))
                .1
                .insert(stored_row, *row);
        }
        Ok(needs)
    }
}
