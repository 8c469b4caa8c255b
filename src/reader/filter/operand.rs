//! The columns and constants in a filter.

use frazil_connector_api::{Error, Result};
use iceberg::spec::{NestedFieldRef, PrimitiveType, Type};
use sqlparser::ast::{DataType, Expr, FunctionArguments, Ident, UnaryOperator, Value as SqlValue};

use super::literal::Constant;
use super::parse::{Binder, unsupported, wrong};
use crate::reader::projection::Path;
use crate::reader::request::{metadata_fields, no_such_column};

pub(super) enum Operand {
    Column(usize),
    Constant(Constant),
}

impl Binder<'_> {
    pub fn kind(&self, at: usize) -> Result<PrimitiveType> {
        self.columns[at].field.field_type.as_primitive_type().cloned().ok_or_else(|| {
            let cause = format!("compares the nested column {:?}", self.columns[at].field.name);
            wrong(cause, "test it with IS NULL, or name a field of a struct as column.field")
        })
    }

    pub fn describe(&self, at: usize) -> String {
        let field = &self.columns[at].field;
        format!("the {} column {:?}", field.field_type, field.name)
    }

    pub fn column(&mut self, expr: &Expr) -> Result<usize> {
        if let Operand::Column(at) = self.operand(expr)? { Ok(at) } else { Err(unsupported(expr)) }
    }

    pub fn operand(&mut self, expr: &Expr) -> Result<Operand> {
        let value = match expr {
            Expr::Nested(inner) => return self.operand(inner),
            Expr::Identifier(name) => return self.find(std::slice::from_ref(name)).map(Operand::Column),
            Expr::CompoundIdentifier(names) => return self.find(names).map(Operand::Column),
            Expr::UnaryOp { op: sign @ (UnaryOperator::Minus | UnaryOperator::Plus), expr: inner }
                if let Expr::Value(number) = &**inner
                    && let SqlValue::Number(number, _) = &number.value =>
            {
                return Ok(Operand::Constant(Constant::Number(format!("{sign}{number}"))));
            }
            // The parser takes a bare `user` for a function.
            Expr::Function(call)
                if call.args == FunctionArguments::None
                    && let [name] = &call.name.0[..]
                    && let Some(name) = name.as_ident() =>
            {
                return self.find(std::slice::from_ref(name)).map(Operand::Column).map_err(|_| unsupported(expr));
            }
            Expr::Value(value) => &value.value,
            Expr::TypedString(typed) if keeps_value(&typed.data_type, &typed.value.value) => &typed.value.value,
            Expr::Cast { expr: inner, data_type, format: None, .. }
                if let Expr::Value(value) = &**inner
                    && keeps_value(data_type, &value.value) =>
            {
                &value.value
            }
            _ => return Err(unsupported(expr)),
        };
        let constant = match value {
            SqlValue::Null => Some(Constant::Null),
            SqlValue::Boolean(value) => Some(Constant::Boolean(*value)),
            SqlValue::Number(number, _) => Some(Constant::Number(number.clone())),
            SqlValue::HexStringLiteral(digits) => hex::decode(digits).ok().map(Constant::Bytes),
            SqlValue::SingleQuotedString(text) | SqlValue::EscapedStringLiteral(text) => {
                Some(Constant::Text(text.clone()))
            }
            _ => None,
        };
        constant.map(Operand::Constant).ok_or_else(|| unsupported(expr))
    }

    /// A bare name may differ in case, if that leaves no doubt.
    fn find(&mut self, names: &[Ident]) -> Result<usize> {
        let top = self.schema.as_struct().fields();
        let (mut fields, mut found) = ([top, &metadata_fields()].concat(), None::<NestedFieldRef>);
        for name in names {
            let is_alike = |field: &&NestedFieldRef| field.name.to_lowercase() == name.value.to_lowercase();
            let alike: Vec<_> = fields.iter().filter(is_alike).collect();
            let field = match (alike.iter().find(|field| field.name == name.value), &alike[..]) {
                (Some(field), _) => (*field).clone(),
                (None, [field]) if name.quote_style.is_none() => (*field).clone(),
                _ => {
                    let known = if found.is_some() && !fields.is_empty() { &fields[..] } else { top };
                    let error = no_such_column(self.table, &name.value, known);
                    let remedy = format!("{}; a string goes in single quotes", error.advice().unwrap_or_default());
                    return Err(error.remedy(remedy));
                }
            };
            fields = if let Type::Struct(inner) = &*field.field_type { inner.fields().to_vec() } else { Vec::new() };
            found = Some(field);
        }
        let field = found.ok_or_else(|| Error::bug("a name in a filter has no parts"))?;
        Ok(self.columns.iter().position(|known| known.field.id == field.id).unwrap_or_else(|| {
            self.columns.push(Path::find(self.schema, field.id).unwrap_or_else(|| Path::top(&field)));
            self.columns.len() - 1
        }))
    }
}

/// A constant is read as its column's type, so a type that is named with it must not be one that would round it.
fn keeps_value(data_type: &DataType, value: &SqlValue) -> bool {
    let SqlValue::SingleQuotedString(text) = value else { return false };
    match data_type {
        DataType::Date => !text.contains(':'),
        other => {
            matches!(other, DataType::Timestamp(None, _) | DataType::Time(None, _) | DataType::Uuid | DataType::Text)
        }
    }
}
