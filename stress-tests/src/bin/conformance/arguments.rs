//! A case's arguments, with their tensors on the device. An error here is a fault of the case, and
//! never counts as the library's refusal.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cantus::args::Operand;
use cantus::{DType, Device, Scalar, Tensor};
use serde::Deserialize;
use serde_json::Value;

use crate::stored::{Layout, Stored};

#[derive(Clone)]
pub struct Arguments<'a> {
    pub device: &'a Device,
    values: &'a BTreeMap<String, Value>,
    /// By name, or by `name.position` for the items of a list.
    tensors: BTreeMap<String, Tensor>,
}

impl<'a> Arguments<'a> {
    pub fn new(
        values: &'a BTreeMap<String, Value>,
        layout: Layout,
        device: &'a Device,
    ) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (name, value) in values {
            let items = value.as_array().into_iter().flatten().enumerate();
            let items = items.map(|(position, item)| (format!("{name}.{position}"), item));
            for (path, value) in items.chain([(name.clone(), value)]) {
                if value.is_object() {
                    tensors.insert(path, Stored::deserialize(value)?.upload(layout, device)?);
                }
            }
        }
        Ok(Self { device, values, tensors })
    }

    /// The same, with other tensors at `paths`.
    pub fn replacing(&self, paths: &[String], tensors: &[Tensor]) -> Self {
        let mut replaced = self.clone();
        replaced.tensors.extend(paths.iter().cloned().zip(tensors.iter().cloned()));
        replaced
    }

    /// A number, flag, text or list of them.
    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<T> {
        T::deserialize(self.value(name)?).with_context(|| format!("argument `{name}`"))
    }

    /// `None` if the argument is null, and else what `read` makes of it.
    pub fn optional<'s, T>(
        &'s self,
        name: &str,
        read: impl FnOnce(&'s Self, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.value(name)?.is_null() { Ok(None) } else { read(self, name).map(Some) }
    }

    pub fn int(&self, name: &str) -> Result<i64> {
        self.get(name)
    }

    /// A list of integers, or one integer as a list.
    pub fn ints(&self, name: &str) -> Result<Vec<i64>> {
        self.value(name)?.as_i64().map_or_else(|| self.get(name), |int| Ok(vec![int]))
    }

    pub fn float(&self, name: &str) -> Result<f64> {
        Ok(self.scalar(name)?.to())
    }

    pub fn scalar(&self, name: &str) -> Result<Scalar> {
        Ok(match self.value(name)? {
            Value::Bool(flag) => (*flag).into(),
            Value::Number(number) if number.is_i64() => self.int(name)?.into(),
            Value::Number(number) if number.is_u64() => self.get::<u64>(name)?.into(),
            Value::Number(_) => self.get::<f64>(name)?.into(),
            // JSON has no infinities and no NaN.
            Value::String(text) => text.parse::<f64>()?.into(),
            _ => bail!("`{name}` is not a number"),
        })
    }

    pub fn dtype(&self) -> Result<DType> {
        Ok(self.get::<&str>("dtype")?.parse()?)
    }

    pub fn input(&self) -> Result<&Tensor> {
        self.tensor("input")
    }

    pub fn tensor(&self, path: &str) -> Result<&Tensor> {
        self.tensors.get(path).with_context(|| format!("there is no tensor `{path}`"))
    }

    pub fn tensors(&self, name: &str) -> Result<Vec<&Tensor>> {
        let items = self.value(name)?.as_array().with_context(|| format!("`{name}` is no list"))?;
        (0..items.len()).map(|position| self.tensor(&format!("{name}.{position}"))).collect()
    }

    /// A tensor, or a weak scalar in its place.
    pub fn operand(&self, name: &str) -> Result<Operand> {
        self.tensors.get(name).map_or_else(|| Ok(self.scalar(name)?.into()), |x| Ok(x.into()))
    }

    /// Gives a builder the tensor `name`, unless that is null.
    pub fn set<B>(&self, builder: B, name: &str, setter: fn(B, &Tensor) -> B) -> Result<B> {
        Ok(self.optional(name, Self::tensor)?.into_iter().fold(builder, setter))
    }

    fn value(&self, name: &str) -> Result<&'a Value> {
        ensure!(self.values.contains_key(name), "there is no argument `{name}`");
        Ok(&self.values[name])
    }
}
