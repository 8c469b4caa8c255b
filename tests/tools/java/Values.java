import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.ZoneOffset;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.UUID;
import org.apache.iceberg.data.GenericRecord;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.types.Type;
import org.apache.iceberg.types.Types;

/** Random values, from so few that deletes and filters often meet them. */
final class Values {
  private static final List<String> TEXTS = List.of("", "a", "ab", "é", "x".repeat(70) + "1", "x".repeat(70) + "2");
  private static final List<Double> DOUBLES = List.of(-1.5, 0.25, 7.0, Double.NaN, Double.POSITIVE_INFINITY);

  private final Random random;

  Values(Random random) {
    this.random = random;
  }

  <T> T oneOf(List<T> choices) {
    return choices.get(random.nextInt(choices.size()));
  }

  Record record(Types.StructType type) {
    Record record = GenericRecord.create(type);
    type.fields().forEach(field -> record.setField(field.name(), of(field.type(), field.isOptional())));
    return record;
  }

  private Object of(Type type, boolean mayBeNull) {
    if (mayBeNull && random.nextInt(6) == 0) {
      return null;
    }
    int small = random.nextInt(9) - 4;
    LocalDateTime time = LocalDateTime.of(1970, 1, 1, 0, 0).plusHours(small * 13L).plusNanos(random.nextInt(2) * 1000L);
    return switch (type.typeId()) {
      case BOOLEAN -> small > 0;
      case INTEGER -> small;
      case LONG -> (long) random.nextInt(40);
      case FLOAT -> oneOf(DOUBLES).floatValue();
      case DOUBLE -> oneOf(DOUBLES);
      case DECIMAL -> BigDecimal.valueOf(small * 125L, ((Types.DecimalType) type).scale());
      case DATE -> LocalDate.ofEpochDay(small * 20L);
      case TIME -> LocalTime.from(time);
      case TIMESTAMP -> ((Types.TimestampType) type).shouldAdjustToUTC() ? time.atOffset(ZoneOffset.UTC) : time;
      case TIMESTAMP_NANO -> time.plusNanos(7).atOffset(ZoneOffset.UTC);
      case STRING -> oneOf(TEXTS);
      case UUID -> new UUID(small, 1);
      case FIXED -> ByteBuffer.allocate(16).putInt(small).array();
      case BINARY -> ByteBuffer.wrap(new byte[] {(byte) small, 1});
      case STRUCT -> record(type.asStructType());
      case LIST -> {
        List<Object> list = new ArrayList<>();
        while (list.size() < small) {
          list.add(of(type.asListType().elementType(), true));
        }
        yield list;
      }
      case MAP -> {
        Map<Object, Object> map = new LinkedHashMap<>();
        for (int count = 0; count < small; count++) {
          map.put(of(type.asMapType().keyType(), false), of(type.asMapType().valueType(), true));
        }
        yield map;
      }
      default -> throw new IllegalArgumentException(type.toString());
    };
  }
}
