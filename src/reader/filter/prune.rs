//! Rules out manifests, files and row groups. In any doubt, they are read.

use std::collections::HashMap;

use iceberg::metadata_columns::is_metadata_field;
use iceberg::spec::{DataContentType, ManifestFile, PartitionSpec, PrimitiveType, Transform, Type};
use parquet::file::metadata::RowGroupMetaData;

use super::{Condition, Filter, Order, Span, TRUE, Test};
use crate::lake::{Listed, Table, result_type, transform};
use crate::reader::projection::Path;
use crate::reader::value::{NAN, Owned, Value, cells};

const SURE_HOURS: i128 = 1_700_000_000;

impl Filter {
    pub(super) fn new(columns: Vec<Path>, condition: Condition, table: &Table) -> Self {
        let source_type = |id: i32| table.field(id)?.field_type.as_primitive_type().cloned();
        let of_spec = |spec: &PartitionSpec| {
            let types = spec.fields().iter().map(|field| result_type(field.transform, source_type(field.source_id)?));
            (spec.spec_id(), (condition.of_partitions(spec, &columns, table), types.collect()))
        };
        let partitions = table.metadata().partition_specs_iter().map(|spec| of_spec(spec)).collect();
        Self { columns, condition, partitions }
    }

    pub fn may_match_manifest(&self, manifest: &ManifestFile) -> bool {
        let Some((condition, types)) = self.partitions.get(&manifest.partition_spec_id) else { return true };
        condition.may_hold(&|at| match (manifest.partitions.as_ref().and_then(|all| all.get(at)), &types[at]) {
            (Some(summary), Some(kind)) => Span::of_summary(summary, kind),
            _ => Span::ANY,
        })
    }

    /// For a delete file, whether it may delete a row that matches.
    pub fn may_match_file(&self, Listed { file, spec, .. }: &Listed) -> bool {
        let partition = |at: usize| Span::exactly(Value::of_literal(file.partition()[at].as_ref()));
        let column = |at: usize| {
            let Path { field, depth, .. } = &self.columns[at];
            let describes_rows = match file.content_type() {
                DataContentType::Data => field.field_type.is_primitive() && !is_metadata_field(field.id),
                DataContentType::EqualityDeletes => file.equality_ids().is_some_and(|ids| ids.contains(&field.id)),
                DataContentType::PositionDeletes => false,
            };
            let was_date =
                file.lower_bounds().get(&field.id).is_some_and(|bound| *bound.data_type() == PrimitiveType::Date)
                    && *field.field_type != Type::Primitive(PrimitiveType::Date);
            if describes_rows && !was_date { Span::of_file(file, field.id, *depth > 0) } else { Span::ANY }
        };
        self.partitions.get(&spec.spec_id()).is_none_or(|(condition, _)| condition.may_hold(&partition))
            && self.condition.may_hold(&column)
    }

    /// `leaves` has the place of each field among the row group's columns.
    pub fn may_match_row_group(&self, group: &RowGroupMetaData, leaves: &HashMap<i32, usize>) -> bool {
        self.condition.may_hold(&|at| {
            let field = &self.columns[at].field;
            match (
                leaves.get(&field.id).and_then(|leaf| group.columns().get(*leaf)),
                field.field_type.as_primitive_type(),
            ) {
                (Some(chunk), Some(kind)) => Span::of_chunk(chunk, kind),
                _ => Span::ANY,
            }
        })
    }
}

impl Condition {
    fn may_hold(&self, span: &dyn Fn(usize) -> Span) -> bool {
        match self {
            Self::All(all) => all.iter().all(|one| one.may_hold(span)),
            Self::Any(any) => any.iter().any(|one| one.may_hold(span)),
            Self::Test(at, test) => test.may_hold(&span(*at)),
            Self::Columns(..) | Self::Unless(_) => true,
        }
    }

    /// A condition on that spec's fields, which holds for the partition of every row that this holds for.
    fn of_partitions(&self, spec: &PartitionSpec, columns: &[Path], table: &Table) -> Self {
        let each = |parts: &[Self]| parts.iter().map(|part| part.of_partitions(spec, columns, table)).collect();
        match self {
            Self::All(all) => Self::All(each(all)),
            Self::Any(any) => Self::Any(each(any)),
            Self::Columns(..) | Self::Unless(_) => TRUE,
            Self::Test(at, test) => {
                let column = &columns[*at].field;
                // A date that has become a timestamp has partitions in both units.
                let is_date = |schema: &&iceberg::spec::SchemaRef| {
                    schema
                        .field_by_id(column.id)
                        .is_some_and(|field| *field.field_type == Type::Primitive(PrimitiveType::Date))
                };
                let was_date = *column.field_type != Type::Primitive(PrimitiveType::Date)
                    && table.metadata().schemas_iter().any(|schema| is_date(&schema));
                let fields =
                    spec.fields().iter().enumerate().filter(|(_, field)| field.source_id == column.id && !was_date);
                Self::All(
                    fields.filter_map(|(at, field)| test.through(field.transform, &column.field_type, at)).collect(),
                )
            }
        }
    }
}

/// What every text that matches begins with.
fn prefix(pattern: &str) -> &str {
    &pattern[..pattern.find(['%', '_', '\\']).unwrap_or(pattern.len())]
}

impl Test {
    fn may_hold(&self, span: &Span) -> bool {
        let (least, most) = (span.least.as_ref(), span.most.as_ref());
        let is_within = |value: &Owned| {
            (span.may_be_nan && *value == NAN)
                || (least.is_none_or(|least| least <= value) && most.is_none_or(|most| value <= most))
        };
        let could = match self {
            Self::Null => return span.may_be_null,
            Self::Compare(order, value) => {
                (order.less && least.is_none_or(|least| least < value))
                    || (order.equal && is_within(value))
                    || (order.greater && (span.may_be_nan || most.is_none_or(|most| most > value)))
            }
            Self::In { values, is_negated: false } => {
                let first = least.map_or(0, |least| values.partition_point(|value| value < least));
                values.get(first).into_iter().chain(values.last()).any(is_within)
            }
            Self::In { values, is_negated: true } => {
                span.may_be_nan || least != most || least.is_none_or(|only| values.binary_search(only).is_err())
            }
            Self::Like { pattern, is_negated: false, ignores_case: false } => {
                let start = prefix(pattern).as_bytes();
                let begins_no_later = |least: &Owned| match least {
                    Value::Bytes(least) => least[..least.len().min(start.len())] <= *start,
                    _ => true,
                };
                least.is_none_or(begins_no_later) && most.is_none_or(|most| *most >= Value::bytes(start))
            }
            Self::NotNull | Self::Like { .. } => true,
        };
        could && span.may_have_value
    }

    /// What it says of the partition field at that place, which that transform makes of its column.
    fn through(&self, by: Transform, kind: &Type, at: usize) -> Option<Condition> {
        let data_type = iceberg::arrow::type_to_arrow_type(kind).ok()?;
        let apply = |value: &Owned| {
            let column = transform(by, &value.to_array(&data_type).ok()?).ok()?;
            Some(cells(&column)?(0).into_owned())
        };
        let test = |test: Self| Some(Condition::Test(at, test));
        let compare = |order: Order, value: Owned| Condition::Test(at, Self::Compare(order, value));
        match (by, self) {
            (Transform::Void | Transform::Unknown | Transform::Bucket(0) | Transform::Truncate(0), _) => None,
            _ if by.result_type(kind).is_err() => None,
            (Transform::Identity, _) | (_, Self::Null | Self::NotNull) => test(self.clone()),
            (Transform::Bucket(_), Self::Compare(Order::EQUAL, value)) => Some(compare(Order::EQUAL, apply(value)?)),
            (Transform::Bucket(_), Self::Compare(..)) => test(Self::NotNull),
            (Transform::Truncate(width), Self::Like { pattern, is_negated: false, ignores_case: false }) => {
                let pattern = prefix(pattern).chars().take(width as usize).chain(['%']).collect();
                test(Self::Like { pattern, is_negated: false, ignores_case: false })
            }
            (_, Self::In { values, is_negated: false }) => {
                let own = values.iter().map(|value| apply(value).map(|own| [rounded_up(by, &own), own]));
                let mut values = own.collect::<Option<Vec<_>>>()?.into_flattened();
                values.sort();
                test(Self::In { values, is_negated: false })
            }
            (_, Self::Compare(order, value)) if !(order.less && order.greater) => {
                // Of whole numbers, "below 10" is "at most 9", which may be a partition earlier.
                let value = match (value, *order) {
                    (Value::Number(number), Order::LESS) => Value::Number(number - 1),
                    (Value::Number(number), Order::GREATER) => Value::Number(number + 1),
                    _ => value.clone(),
                };
                let own = apply(&value)?;
                let is_sure = (Value::Number(-SURE_HOURS)..Value::Number(SURE_HOURS)).contains(&own);
                let mut at_most = vec![compare(Order::AT_MOST, rounded_up(by, &own))];
                // Truncating one of the least integers wraps around to the greatest.
                if let (Transform::Truncate(width), Value::Number(_)) = (by, &value) {
                    (own <= value).then_some(())?;
                    let near = |most: i128| [(Order::GREATER, most - i128::from(width)), (Order::AT_MOST, most)];
                    let wrapped =
                        |most| Condition::All(near(most).map(|(order, n)| compare(order, Value::Number(n))).into());
                    at_most.extend([wrapped(i32::MAX.into()), wrapped(i64::MAX.into())]);
                }
                let sides = [(!order.less, compare(Order::AT_LEAST, own)), (!order.greater, Condition::Any(at_most))];
                let within =
                    Condition::All(sides.into_iter().filter_map(|(applies, side)| applies.then_some(side)).collect());
                if by != Transform::Hour {
                    return Some(within);
                }
                // The hours of the farthest instants overflow, and come out among the farthest on the other side.
                let far = [(Order::LESS, -SURE_HOURS), (Order::GREATER, SURE_HOURS)]
                    .map(|(order, n)| compare(order, Value::Number(n)));
                is_sure.then(|| Condition::Any([within].into_iter().chain(far).collect()))
            }
            _ => test(Self::NotNull),
        }
    }
}

/// Some writers have put times before 1970 in the partition after their own.
fn rounded_up(by: Transform, own: &Owned) -> Owned {
    match (by, own) {
        (Transform::Year | Transform::Month | Transform::Day | Transform::Hour, Value::Number(number @ ..0)) => {
            Value::Number(number + 1)
        }
        _ => own.clone(),
    }
}
