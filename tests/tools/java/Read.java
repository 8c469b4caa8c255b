import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.BaseTable;
import org.apache.iceberg.MetadataColumns;
import org.apache.iceberg.Schema;
import org.apache.iceberg.StaticTableOperations;
import org.apache.iceberg.Table;
import org.apache.iceberg.data.IcebergGenerics;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.expressions.Expression;
import org.apache.iceberg.expressions.Expressions;
import org.apache.iceberg.hadoop.HadoopFileIO;
import org.apache.iceberg.io.CloseableIterable;
import org.apache.iceberg.types.Types;
import org.apache.iceberg.util.ByteBuffers;

/**
 * Iceberg's own reading of tables. Takes a file with a JSON array of reads, each with `metadata`, `snapshot`, and
 * perhaps `filter` and `lineage`. Prints the rows of each, spelt as `frazil scan --format jsonl` spells them.
 */
public final class Read {
  private static final ObjectMapper JSON = new ObjectMapper();

  public static void main(String[] arguments) throws IOException {
    HadoopFileIO files = new HadoopFileIO(new Configuration());
    List<Object> results = new ArrayList<>();
    for (JsonNode read : JSON.readTree(new File(arguments[0]))) {
      Table table = new BaseTable(new StaticTableOperations(read.get("metadata").asText(), files), "table");
      long snapshot = read.get("snapshot").asLong();
      Schema schema = table.schemas().get(table.snapshot(snapshot).schemaId());
      if (read.path("lineage").asBoolean()) {
        schema = MetadataColumns.schemaWithRowLineage(schema);
      }
      Expression filter = read.hasNonNull("filter") ? filter(read.get("filter")) : Expressions.alwaysTrue();
      List<Object> rows = new ArrayList<>();
      try (CloseableIterable<Record> records =
          IcebergGenerics.read(table).useSnapshot(snapshot).project(schema).where(filter).build()) {
        for (Record record : records) {
          rows.add(row(record, schema.columns()));
        }
      }
      results.add(rows);
    }
    JSON.writeValue(System.out, results);
  }

  /** From `[OPERATOR, COLUMN, VALUE...]` or `["AND" or "OR", FILTER, FILTER]`. As in SQL, NULL matches no comparison. */
  private static Expression filter(JsonNode node) {
    String operator = node.get(0).asText();
    String column = node.get(1).asText();
    List<Object> values = new ArrayList<>();
    for (int at = 2; at < node.size(); at++) {
      values.add(JSON.convertValue(node.get(at), Object.class));
    }
    return switch (operator) {
      case "AND" -> Expressions.and(filter(node.get(1)), filter(node.get(2)));
      case "OR" -> Expressions.or(filter(node.get(1)), filter(node.get(2)));
      case "IS NULL" -> Expressions.isNull(column);
      default -> Expressions.and(Expressions.notNull(column), comparison(operator, column, values));
    };
  }

  private static Expression comparison(String operator, String column, List<Object> values) {
    return switch (operator) {
      case "=" -> Expressions.equal(column, values.get(0));
      case "<>" -> Expressions.notEqual(column, values.get(0));
      case "<" -> Expressions.lessThan(column, values.get(0));
      case "<=" -> Expressions.lessThanOrEqual(column, values.get(0));
      case ">" -> Expressions.greaterThan(column, values.get(0));
      case ">=" -> Expressions.greaterThanOrEqual(column, values.get(0));
      case "IN" -> Expressions.in(column, values);
      case "NOT IN" -> Expressions.notIn(column, values);
      case "LIKE" -> Expressions.startsWith(column, values.get(0).toString().replace("%", ""));
      case "IS NOT NULL" -> Expressions.alwaysTrue();
      default -> throw new IllegalArgumentException(operator);
    };
  }

  private static Map<String, Object> row(Record record, List<Types.NestedField> fields) {
    Map<String, Object> cells = new LinkedHashMap<>();
    fields.forEach(field -> cells.put(field.name(), spelt(record.getField(field.name()))));
    return cells;
  }

  private static Object spelt(Object value) {
    if (value == null || value instanceof Boolean) {
      return value;
    } else if (value instanceof Number number) {
      return Double.isFinite(number.doubleValue()) ? number : number.toString();
    } else if (value instanceof Record record) {
      return row(record, record.struct().fields());
    } else if (value instanceof List<?> list) {
      return list.stream().map(Read::spelt).toList();
    } else if (value instanceof Map<?, ?> map) {
      Map<String, Object> entries = new LinkedHashMap<>();
      map.forEach((key, inner) -> entries.put(spelt(key).toString(), spelt(inner)));
      return entries;
    } else if (value instanceof ByteBuffer bytes) {
      return spelt(ByteBuffers.toByteArray(bytes));
    } else if (value instanceof byte[] bytes) {
      return HexFormat.of().formatHex(bytes);
    } else if (value instanceof LocalTime time) {
      return time.toString().length() == 5 ? time + ":00" : time.toString();
    } else if (value instanceof LocalDateTime time) {
      return time.toLocalDate() + "T" + spelt(time.toLocalTime());
    } else if (value instanceof OffsetDateTime time) {
      return spelt(time.toLocalDateTime()) + "Z";
    }
    return value.toString();
  }
}
