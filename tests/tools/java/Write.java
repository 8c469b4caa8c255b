import static org.apache.iceberg.types.Types.NestedField.optional;
import static org.apache.iceberg.types.Types.NestedField.required;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.UUID;
import java.util.function.Consumer;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.BaseTable;
import org.apache.iceberg.DataFile;
import org.apache.iceberg.DeleteFile;
import org.apache.iceberg.FileContent;
import org.apache.iceberg.FileFormat;
import org.apache.iceberg.FileScanTask;
import org.apache.iceberg.PartitionKey;
import org.apache.iceberg.PartitionSpec;
import org.apache.iceberg.RowDelta;
import org.apache.iceberg.Schema;
import org.apache.iceberg.StructLike;
import org.apache.iceberg.Table;
import org.apache.iceberg.UpdateSchema;
import org.apache.iceberg.data.BaseDeleteLoader;
import org.apache.iceberg.data.GenericFileWriterFactory;
import org.apache.iceberg.data.InternalRecordWrapper;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.deletes.BaseDVFileWriter;
import org.apache.iceberg.deletes.EqualityDeleteWriter;
import org.apache.iceberg.deletes.PositionDelete;
import org.apache.iceberg.deletes.PositionDeleteIndex;
import org.apache.iceberg.deletes.PositionDeleteWriter;
import org.apache.iceberg.encryption.EncryptedOutputFile;
import org.apache.iceberg.expressions.Expressions;
import org.apache.iceberg.expressions.Literal;
import org.apache.iceberg.hadoop.HadoopTables;
import org.apache.iceberg.io.DataWriter;
import org.apache.iceberg.io.OutputFileFactory;
import org.apache.iceberg.types.Types;

/**
 * Writes tables with random histories by Iceberg's own code. Takes a folder and seeds, and prints the metadata file of
 * each table. A table starts in format 1, 2 or 3 by its seed, and ends in format 3.
 */
public final class Write {
  private static final Types.StructType PLACE =
      Types.StructType.of(optional(20, "city", Types.StringType.get()), optional(21, "zone", Types.IntegerType.get()));
  private static final Types.StructType LINE = Types.StructType.of(optional(23, "count", Types.IntegerType.get()));
  private static final Schema SCHEMA =
      new Schema(
          required(1, "id", Types.LongType.get()),
          optional(2, "n", Types.IntegerType.get()),
          optional(3, "text", Types.StringType.get()),
          optional(4, "price", Types.DecimalType.of(9, 2)),
          optional(5, "on_day", Types.DateType.get()),
          optional(6, "at", Types.TimestampType.withZone()),
          optional(7, "ratio", Types.FloatType.get()),
          optional(8, "odd name", Types.BooleanType.get()),
          optional(9, "token", Types.UUIDType.get()),
          optional(10, "digest", Types.FixedType.ofLength(16)),
          optional(11, "bytes", Types.BinaryType.get()),
          optional(12, "clock", Types.TimeType.get()),
          optional(13, "local", Types.TimestampType.withoutZone()),
          optional(14, "place", PLACE),
          optional(15, "lines", Types.ListType.ofOptional(22, LINE)),
          optional(16, "by_day", Types.MapType.ofOptional(24, 25, Types.DateType.get(), Types.UUIDType.get())));
  private static final List<List<String>> KEYS =
      List.of(List.of("id"), List.of("text"), List.of("n", "on_day"), List.of("price", "at"), List.of("token"));

  private final Random random;
  private final Values values;
  private final Table table;
  private final List<Runnable> evolutions = new ArrayList<>();
  private final Map<String, List<Record>> written = new HashMap<>();

  private Write(String folder, int seed) {
    random = new Random(seed);
    values = new Values(random);
    Map<String, String> properties =
        Map.of(
            "format-version", String.valueOf(1 + seed % 3),
            "write.parquet.row-group-size-bytes", "1",
            "write.parquet.row-group-check-min-record-count", "3",
            "write.parquet.row-group-check-max-record-count", "3",
            "write.parquet.compression-codec", values.oneOf(List.of("zstd", "gzip", "snappy")),
            "write.metadata.compression-codec", values.oneOf(List.of("none", "gzip")),
            "write.metadata.metrics.default", values.oneOf(List.of("truncate(16)", "full", "counts", "none")),
            "commit.manifest.min-count-to-merge", "4");
    table = new HadoopTables(new Configuration()).create(SCHEMA, PartitionSpec.unpartitioned(), properties, folder);
  }

  public static void main(String[] arguments) throws IOException {
    Map<String, String> tables = new LinkedHashMap<>();
    for (String seed : List.of(arguments).subList(1, arguments.length)) {
      Write writer = new Write(arguments[0] + "/" + seed, seed.equals("unreadable") ? 2 : Integer.parseInt(seed));
      if (seed.equals("unreadable")) {
        writer.unreadable();
      } else {
        writer.history();
      }
      tables.put(seed, ((BaseTable) writer.table).operations().current().metadataFileLocation());
    }
    new ObjectMapper().writeValue(System.out, tables);
  }

  /** A snapshot in Parquet, then one with an Avro file, and then a variant column. */
  private void unreadable() throws IOException {
    append();
    table.newAppend().appendFile(data(rows(1), table.spec(), null, FileFormat.AVRO)).commit();
    table.updateSchema().addColumn("anything", Types.VariantType.get()).commit();
  }

  private void history() throws IOException {
    planEvolutions();
    append();
    for (int step = 1; step <= 18; step++) {
      if (step % 6 == 0 && version() < step / 6 + 1 && version() < 3) {
        table.updateProperties().set("format-version", String.valueOf(version() + 1)).commit();
      }
      if (step == 14) {
        addDefaults();
      }
      if (!evolutions.isEmpty() && random.nextInt(3) > 0) {
        evolutions.remove(0).run();
      }
      switch (tasks().isEmpty() ? 0 : version() == 1 ? random.nextInt(3) : random.nextInt(10)) {
        case 0, 1 -> append();
        case 2 -> table.newDelete().deleteFile(values.oneOf(tasks()).file()).commit();
        case 3 -> compact();
        default -> delta();
      }
    }
  }

  private void planEvolutions() {
    List<Consumer<UpdateSchema>> changes =
        List.of(
            schema -> schema.updateColumn("n", Types.LongType.get()).updateColumn("ratio", Types.DoubleType.get()),
            schema -> schema.updateColumn("price", Types.DecimalType.of(20, 2)).moveFirst("clock"),
            schema -> schema.renameColumn("bytes", "local_bytes").renameColumn("local", "bytes_no_more"),
            schema -> schema.addColumn("place", "street", Types.StringType.get()).moveFirst("place.zone"),
            schema -> schema.deleteColumn("lines.element.count").addColumn("lines", "count", Types.DateType.get()));
    changes.forEach(change -> evolutions.add(() -> {
      UpdateSchema update = table.updateSchema();
      change.accept(update);
      update.commit();
    }));
    var terms =
        new ArrayList<>(
            List.of(
                Expressions.ref("odd name"),
                Expressions.ref("token"),
                Expressions.ref("n"),
                Expressions.bucket("id", 2),
                Expressions.truncate("id", 16),
                Expressions.truncate("text", 1),
                Expressions.truncate("price", 300),
                Expressions.month("on_day"),
                Expressions.day("at")));
    Collections.shuffle(terms, random);
    terms.subList(0, 3).forEach(term -> evolutions.add(() -> {
      var update = table.updateSpec();
      table.spec().fields().stream()
          .filter(field -> !field.transform().isVoid() && random.nextBoolean())
          .forEach(field -> update.removeField(field.name()));
      update.addField(term).commit();
    }));
    Collections.shuffle(evolutions, random);
  }

  private void addDefaults() {
    table
        .updateSchema()
        .addRequiredColumn("state", Types.StringType.get(), Literal.of("new"))
        .addColumn("fee", Types.DecimalType.of(9, 2), Literal.of(new BigDecimal("1.50")))
        .addColumn("mark", Types.UUIDType.get(), Literal.of(new UUID(-1, 2)))
        .addColumn("place", "floor", Types.IntegerType.get(), Literal.of(3))
        .addColumn("precisely", Types.TimestampNanoType.withZone())
        .commit();
  }

  private int version() {
    return ((BaseTable) table).operations().current().formatVersion();
  }

  private List<FileScanTask> tasks() {
    List<FileScanTask> tasks = new ArrayList<>();
    table.newScan().planFiles().forEach(tasks::add);
    tasks.sort((a, b) -> a.file().location().compareTo(b.file().location()));
    return tasks;
  }

  private List<Record> rows(int count) {
    List<Record> rows = new ArrayList<>();
    while (rows.size() < count) {
      rows.add(values.record(table.schema().asStruct()));
    }
    return rows;
  }

  /** Named in order, so that a seed decides which file is chosen. */
  private EncryptedOutputFile newFile(FileFormat format) {
    String location = table.location() + "/data/" + format.addExtension(String.format("%04d", written.size()));
    written.put(location, List.of());
    return table.encryption().encrypt(table.io().newOutputFile(location));
  }

  private GenericFileWriterFactory.Builder writers() {
    return new GenericFileWriterFactory.Builder(table);
  }

  private DataFile data(List<Record> rows, PartitionSpec spec, StructLike partition, FileFormat format)
      throws IOException {
    DataWriter<Record> writer = writers().dataFileFormat(format).build().newDataWriter(newFile(format), spec, partition);
    try (writer) {
      rows.forEach(writer::write);
    }
    written.put(writer.toDataFile().location(), rows);
    return writer.toDataFile();
  }

  private List<DataFile> newData() throws IOException {
    Map<PartitionKey, List<Record>> partitions = new LinkedHashMap<>();
    for (Record row : rows(12)) {
      PartitionKey key = new PartitionKey(table.spec(), table.schema());
      key.partition(new InternalRecordWrapper(table.schema().asStruct()).wrap(row));
      partitions.computeIfAbsent(key, unused -> new ArrayList<>()).add(row);
    }
    List<DataFile> files = new ArrayList<>();
    for (var partition : partitions.entrySet()) {
      files.add(data(partition.getValue(), table.spec(), partition.getKey(), FileFormat.PARQUET));
    }
    return files;
  }

  private void append() throws IOException {
    var append = table.newAppend();
    newData().forEach(append::appendFile);
    append.commit();
  }

  /** Writes a file again with its old sequence number, so that the equality deletes since then still apply. */
  private void compact() throws IOException {
    for (FileScanTask task : tasks()) {
      List<Record> rows = written.get(task.file().location());
      boolean hasPositions = task.deletes().stream().anyMatch(file -> file.content() == FileContent.POSITION_DELETES);
      if (!hasPositions && rows.get(0).struct().equals(table.schema().asStruct())) {
        table
            .newRewrite()
            .validateFromSnapshot(table.currentSnapshot().snapshotId())
            .dataSequenceNumber(task.file().dataSequenceNumber())
            .deleteFile(task.file())
            .addFile(data(rows, task.spec(), task.file().partition(), FileFormat.PARQUET))
            .commit();
        return;
      }
    }
  }

  /** New rows, and deletes of both kinds for old rows and new ones, in one snapshot. */
  private void delta() throws IOException {
    RowDelta delta = table.newRowDelta().validateFromSnapshot(table.currentSnapshot().snapshotId());
    Map<String, List<DeleteFile>> earlier = new HashMap<>();
    List<DataFile> files = new ArrayList<>(random.nextBoolean() ? newData() : List.of());
    files.forEach(delta::addRows);
    for (FileScanTask task : tasks()) {
      files.add(task.file());
      var positions = task.deletes().stream().filter(file -> file.content() == FileContent.POSITION_DELETES);
      earlier.put(task.file().location(), positions.toList());
    }
    DataFile chosen = values.oneOf(files);
    PartitionSpec spec = table.specs().get(chosen.specId());
    if (random.nextBoolean()) {
      boolean isGlobal = random.nextBoolean();
      delta.addDeletes(equality(isGlobal ? table.specs().get(0) : spec, isGlobal ? null : chosen.partition()));
    }
    Map<String, Long> positions = new TreeMap<>();
    for (DataFile file : files) {
      if (file.specId() == chosen.specId() && file.partition().toString().equals(chosen.partition().toString())) {
        positions.put(file.location(), random.nextLong(file.recordCount()));
      }
    }
    if (version() == 2) {
      delta.addDeletes(positions(positions, spec, chosen.partition()));
    } else {
      vectors(delta, positions, earlier, spec, chosen.partition());
    }
    delta.commit();
  }

  private DeleteFile equality(PartitionSpec spec, StructLike partition) throws IOException {
    List<String> key = values.oneOf(KEYS);
    Schema stored = random.nextInt(3) == 0 ? table.schema() : table.schema().select(key);
    int[] ids = key.stream().mapToInt(name -> stored.findField(name).fieldId()).toArray();
    EqualityDeleteWriter<Record> writer =
        writers()
            .equalityFieldIds(ids)
            .equalityDeleteRowSchema(stored)
            .build()
            .newEqualityDeleteWriter(newFile(FileFormat.PARQUET), spec, partition);
    try (writer) {
      for (int count = key.size() > 1 || key.contains("id") ? 8 : 1; count > 0; count--) {
        writer.write(values.record(stored.asStruct()));
      }
    }
    return writer.toDeleteFile();
  }

  private DeleteFile positions(Map<String, Long> positions, PartitionSpec spec, StructLike partition)
      throws IOException {
    PositionDeleteWriter<Record> writer =
        writers().build().newPositionDeleteWriter(newFile(FileFormat.PARQUET), spec, partition);
    try (writer) {
      positions.forEach((path, row) -> writer.write(PositionDelete.<Record>create().set(path, row)));
    }
    return writer.toDeleteFile();
  }

  private void vectors(
      RowDelta delta,
      Map<String, Long> positions,
      Map<String, List<DeleteFile>> earlier,
      PartitionSpec spec,
      StructLike partition)
      throws IOException {
    BaseDeleteLoader loader = new BaseDeleteLoader(file -> table.io().newInputFile(file.location()));
    OutputFileFactory files = OutputFileFactory.builderFor(table, 0, 0).format(FileFormat.PUFFIN).build();
    BaseDVFileWriter writer =
        new BaseDVFileWriter(files, path -> {
          List<DeleteFile> own = earlier.getOrDefault(path, List.of());
          return own.isEmpty() ? (PositionDeleteIndex) null : loader.loadPositionDeletes(own, path);
        });
    try (writer) {
      positions.forEach((path, row) -> writer.delete(path, row, spec, partition));
    }
    writer.result().deleteFiles().forEach(delta::addDeletes);
    writer.result().rewrittenDeleteFiles().forEach(delta::removeDeletes);
  }
}
