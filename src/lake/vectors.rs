//! Deletion vectors: the deleted rows of one data file each, as blobs of a Puffin file.

use std::collections::HashMap;

use frazil_connector_api::{Context, Result};
use iceberg::metadata_columns::RESERVED_FIELD_ID_POS;
use iceberg::puffin::{Blob, CompressionCodec, DELETION_VECTOR_V1, PuffinWriter};
use iceberg::spec::{DataContentType, DataFile, DataFileBuilder, DataFileFormat, Struct};
use roaring::{RoaringBitmap, RoaringTreemap};

use super::{Storage, Table, recovered};

const MAGIC: [u8; 4] = [0xD1, 0xD3, 0x39, 0x64];
/// A Puffin file has this much before its first blob.
const PUFFIN_HEADER_BYTES: i64 = 4;

/// The length, the magic number, the bitmap, and a checksum of those two.
fn encode(mut rows: RoaringBitmap) -> Result<Vec<u8>> {
    rows.optimize();
    let mut body = MAGIC.to_vec();
    RoaringTreemap::from_bitmaps([(0, rows)]).serialize_into(&mut body).or_bug()?;
    Ok([&(body.len() as u32).to_be_bytes()[..], &body, &crc32fast::hash(&body).to_be_bytes()].concat())
}

/// Fails with what is wrong with it.
pub(crate) fn decode_vector(blob: &[u8]) -> Result<RoaringTreemap, &'static str> {
    let (length, rest) = blob.split_first_chunk().ok_or("it is too short")?;
    let (body, checksum) = rest.split_last_chunk().ok_or("it is too short")?;
    if u32::from_be_bytes(*length) as usize != body.len() {
        return Err("its length is not the one in its manifest");
    }
    if u32::from_be_bytes(*checksum) != crc32fast::hash(body) {
        return Err("its checksum is wrong");
    }
    let bitmap = body.strip_prefix(&MAGIC).ok_or("it is another kind of blob")?;
    RoaringTreemap::deserialize_from(bitmap).map_err(|_| "its bitmap is malformed")
}

/// All the deleted rows of one data file.
pub(crate) struct Vector {
    pub data_file: String,
    pub partition: Struct,
    pub rows: RoaringBitmap,
}

/// Writes them as one file, and returns the entry of each, in order.
pub(crate) async fn write_vectors(storage: &Storage, table: &Table, vectors: Vec<Vector>) -> Result<Vec<DataFile>> {
    if vectors.is_empty() {
        return Ok(Vec::new());
    }
    let failed = |error: iceberg::Error| recovered("cannot write deletion vectors", &error);
    let location = table.new_location("data", "-deletes.puffin");
    let creator = HashMap::from([("created-by".into(), format!("Frazil {}", env!("CARGO_PKG_VERSION")))]);
    let mut puffin = PuffinWriter::new(&storage.output(location.clone()), creator, false).await.map_err(failed)?;
    let (mut entries, mut offset) = (Vec::new(), PUFFIN_HEADER_BYTES);
    for Vector { data_file, partition, rows } in vectors {
        let (count, data) = (rows.len(), encode(rows)?);
        let properties =
            [("referenced-data-file".into(), data_file.clone()), ("cardinality".into(), count.to_string())];
        let mut entry = DataFileBuilder::default();
        entry.content(DataContentType::PositionDeletes).file_format(DataFileFormat::Puffin).file_path(location.clone());
        entry.partition(partition).record_count(count).referenced_data_file(Some(data_file));
        entry.content_offset(Some(offset)).content_size_in_bytes(Some(data.len() as i64));
        entries.push(entry);
        offset += data.len() as i64;
        // The snapshot and its sequence number are inherited from the manifest.
        let blob = Blob::builder().r#type(DELETION_VECTOR_V1.to_owned()).fields(vec![RESERVED_FIELD_ID_POS]);
        let blob = blob.snapshot_id(-1).sequence_number(-1).data(data).properties(properties.into()).build();
        puffin.add(blob, CompressionCodec::None).await.map_err(failed)?;
    }
    let bytes = puffin.close().await.map_err(failed)?.size;
    entries.into_iter().map(|mut entry| entry.file_size_in_bytes(bytes).build().or_bug()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_has_the_bytes_that_the_specification_gives() {
        let blob = encode([1, 9].into()).unwrap();
        // One bitmap for the key 0: its cookie, one container of two values, that container's offset, and the values.
        let bitmap = "0100000000000000 00000000 3a300000 01000000 0000 0100 10000000 0100 0900".replace(' ', "");
        assert_eq!(hex::encode(&blob[..blob.len() - 4]), format!("00000024d1d33964{bitmap}"));
        assert_eq!(decode_vector(&blob), Ok([1, 9].into()));
    }

    #[test]
    fn any_damage_to_a_vector_is_noticed() {
        let blob = encode((5..70_000).chain([1 << 31]).collect()).unwrap();
        for at in 0..blob.len() {
            let mut damaged = blob.clone();
            damaged[at] ^= 0x10;
            assert!(decode_vector(&damaged).is_err() && decode_vector(&blob[..at]).is_err(), "byte {at}");
        }
    }
}
