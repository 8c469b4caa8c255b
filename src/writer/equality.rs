//! Writes the keys that a segment replaces as equality deletes.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{RecordBatch, UInt32Array};
use frazil_connector_api::{Context, Result};
use iceberg::spec::{DataContentType, DataFile, Schema, Struct};

use super::fold::Folded;
use super::{Target, WriteContext};
use crate::lake::FileWriter;
use crate::mapping::{Mapping, partition_of};
use crate::reader::KeyHasher;

const BATCH_ROWS: usize = 8192;

/// One file for the whole table, or where the key decides the partition, one for each partition.
pub(super) async fn write(
    context: &WriteContext,
    target: &Target,
    mapping: &Arc<Mapping>,
    folded: &Arc<Folded>,
) -> Result<Vec<DataFile>> {
    let (mapping, folded) = (mapping.clone(), folded.clone());
    let fields = mapping.table().key.iter().map(|&column| mapping.schema.as_struct().fields()[column].clone());
    let schema = Arc::new(Schema::builder().with_fields(fields).build().or_bug()?);
    let arrow_schema = Arc::new(iceberg::arrow::schema_to_arrow_schema(&schema).or_bug()?);
    let gather = move || {
        let keys = RecordBatch::try_new(arrow_schema, folded.gather_keys(&mapping.table().key)?).or_bug()?;
        Ok((partitions(&mapping, &keys)?, keys))
    };
    let (partitions, keys) = context.workers.run(gather).await?;

    let (mut written, table, content) = (Vec::new(), target.table(), DataContentType::EqualityDeletes);
    for (partition, rows) in partitions {
        let file = FileWriter::new(
            &context.storage,
            &context.workers,
            &table,
            content,
            schema.clone(),
            context.row_group_bytes(),
        );
        let mut file = file?.in_partition(partition);
        for rows in rows.chunks(BATCH_ROWS) {
            file.write(arrow_select::take::take_record_batch(&keys, &UInt32Array::from(rows.to_vec())).or_bug()?)
                .await?;
        }
        written.extend(file.finish().await?);
    }
    Ok(written)
}

fn partitions(mapping: &Mapping, keys: &RecordBatch) -> Result<Vec<(Struct, Vec<u32>)>> {
    if !(mapping.is_partitioned() && mapping.key_decides_partition()) {
        return Ok(vec![(Struct::empty(), (0..keys.num_rows() as u32).collect())]);
    }
    let in_key = |column: usize| mapping.table().key.iter().position(|key| *key == column);
    let values = mapping.partition_values(mapping.partition_sources().filter_map(in_key).map(|at| keys.column(at)))?;
    let (hasher, mut rows) =
        (KeyHasher::new(&rand::random(), (0..values.len() as i32).collect()), BTreeMap::<_, Vec<_>>::new());
    hasher.hashes(&values)?.into_iter().zip(0..).for_each(|(hash, row)| rows.entry(hash).or_default().push(row));
    rows.into_values().map(|rows| Ok((partition_of(&values, rows[0] as usize)?, rows))).collect()
}
