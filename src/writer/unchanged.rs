//! Fills unchanged cells from the stored versions of their rows.
//!
//! Such cells are the large ones, so a few bytes of changes can stand for gigabytes of values. They are never all in
//! memory: the rows are written in the order of their stored versions, while each old file is read.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::UInt32Array;
use arrow_array::cast::AsArray;
use frazil_connector_api::{Context, Error, Result};
use futures::TryStreamExt;
use itertools::Itertools;

use super::fold::{Folded, Row, no_earlier_version};
use super::{DataFiles, Target, WriteContext};
use crate::config::Mode;
use crate::index::SegmentNumber;
use crate::mapping::Mapping;
use crate::mapping::columns::POSITION;
use crate::reader::{FileRef, Rows, read_file};

/// For each file, its rows that are needed and the rows that need each.
type Needs = BTreeMap<Arc<str>, (FileRef, BTreeMap<u32, Vec<Row>>)>;

pub(super) async fn complete(files: &mut DataFiles, folded: &Arc<Folded>) -> Result<()> {
    if folded.incomplete.is_empty() {
        return Ok(());
    }
    let (context, projection) = (files.context.clone(), files.mapping.projection(folded.stored_columns())?);
    for (file, rows) in needs(&files.context, &files.target, &files.mapping, files.segment, folded).await?.into_values()
    {
        let wanted = rows.keys().collect();
        let mut stored = read_file(&context.storage, &context.workers, &file, &projection, Rows::Only(wanted)).await?;
        let mut needers = rows.into_values();
        while let Some(stored) = stored.try_next().await? {
            let pairs = (0..stored.num_rows() as u32).zip(needers.by_ref());
            let (places, rows): (Vec<_>, Vec<_>) =
                pairs.flat_map(|(at, rows)| rows.into_iter().map(move |row| (at, row))).unzip();
            // A log has a row for each update, and any number of them may need one large value.
            for (places, rows) in places.chunks(stored.num_rows()).zip(rows.chunks(stored.num_rows())) {
                let (stored, places, rows, folded) =
                    (stored.clone(), UInt32Array::from(places.to_vec()), rows.to_vec(), folded.clone());
                let gather = move || {
                    folded.gather(&rows, Some(&arrow_select::take::take_record_batch(&stored, &places).or_bug()?))
                };
                files.write(gather).await?;
            }
        }
        if needers.len() > 0 {
            return Err(Error::bug(format!("{} has fewer rows than the key index says", file.location)));
        }
    }
    Ok(())
}

async fn needs(
    context: &WriteContext,
    target: &Target,
    mapping: &Mapping,
    segment: SegmentNumber,
    folded: &Folded,
) -> Result<Needs> {
    let hashes: Vec<_> = folded.incomplete.iter().map(|(hash, ..)| *hash).dedup().collect();
    let resolver = target.index.resolver(None);
    let places = if mapping.mode() == Mode::Log {
        newest_in_log(context, mapping, resolver.versions(segment, &hashes), hashes.len()).await?
    } else {
        let locate = move || {
            let places = resolver.locate(segment, hashes.into_iter()).into_iter();
            Ok(places.map(|place| place.map(|(file, row)| (file.clone(), row))).collect())
        };
        context.workers.run(locate).await?
    };
    let mut needs = Needs::new();
    for (place, needers) in places.into_iter().zip(folded.incomplete.chunk_by(|a, b| a.0 == b.0)) {
        match place {
            Some((file, stored_row)) => {
                let (_, rows) = needs.entry(file.location.clone()).or_insert_with(|| (file, BTreeMap::new()));
                rows.entry(stored_row).or_default().extend(needers.iter().map(|(_, row, _)| *row));
            }
            None if needers.iter().all(|(.., is_optional)| *is_optional) => {}
            None => return Err(no_earlier_version(mapping)),
        }
    }
    Ok(needs)
}

/// A log has every version of a key, and after a compaction only `_position` says which is the last.
async fn newest_in_log(
    context: &WriteContext,
    mapping: &Mapping,
    versions: Vec<(&FileRef, BTreeMap<u32, usize>)>,
    keys: usize,
) -> Result<Vec<Option<(FileRef, u32)>>> {
    let projection = mapping.projection(mapping.added(POSITION))?;
    let mut newest: Vec<(String, Option<(FileRef, u32)>)> = vec![Default::default(); keys];
    for (file, rows) in versions {
        let wanted = rows.keys().collect();
        let mut batches = read_file(&context.storage, &context.workers, file, &projection, Rows::Only(wanted)).await?;
        let mut rows = rows.into_iter();
        while let Some(batch) = batches.try_next().await? {
            for (position, (row, key)) in batch.column(0).as_string::<i32>().iter().zip(rows.by_ref()) {
                if let Some(position) = position.filter(|position| **position >= *newest[key].0) {
                    newest[key] = (position.to_owned(), Some((file.clone(), row)));
                }
            }
        }
    }
    Ok(newest.into_iter().map(|(_, place)| place).collect())
}
