//! What goes into a statement, and comes out of one.

use std::borrow::Cow;
use std::time::Duration;

use jiff::Timestamp;

#[derive(Debug, Clone)]
pub enum Value<'a> {
    Null(Kind),
    Bool(bool),
    Int(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// An embedding, as [`vector_bytes`] writes it. It is read back as bytes.
    Vector(Cow<'a, [u8]>),
    /// These two are for `IN (SELECT value FROM json_each(?1))`.
    Ints(Cow<'a, [i64]>),
    Texts(Cow<'a, [String]>),
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    /// Of a null that was read from a column.
    Unknown,
    Bool,
    Int,
    Real,
    Text,
    Bytes,
    Vector,
    Ints,
    Texts,
}

impl Value<'_> {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Null(kind) => *kind,
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) => Kind::Int,
            Self::Real(_) => Kind::Real,
            Self::Text(_) => Kind::Text,
            Self::Bytes(_) => Kind::Bytes,
            Self::Vector(_) => Kind::Vector,
            Self::Ints(_) => Kind::Ints,
            Self::Texts(_) => Kind::Texts,
        }
    }

    /// About how many bytes it takes.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) | Self::Vector(bytes) => bytes.len(),
            _ => 8,
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null(kind) => Value::Null(kind),
            Self::Bool(it) => Value::Bool(it),
            Self::Int(it) => Value::Int(it),
            Self::Real(it) => Value::Real(it),
            Self::Text(it) => Value::Text(it.into_owned().into()),
            Self::Bytes(it) => Value::Bytes(it.into_owned().into()),
            Self::Vector(it) => Value::Vector(it.into_owned().into()),
            Self::Ints(it) => Value::Ints(it.into_owned().into()),
            Self::Texts(it) => Value::Texts(it.into_owned().into()),
        }
    }
}

/// A Rust value as a statement's parameter.
pub trait Param {
    const KIND: Kind;

    fn value(&self) -> Value<'_>;
}

macro_rules! params {
    ($($type:ty: $kind:ident = |$it:ident| $value:expr;)+) => {$(
        impl Param for $type {
            const KIND: Kind = Kind::$kind;

            fn value(&self) -> Value<'_> {
                let $it = self;
                Value::$kind($value)
            }
        }
    )+};
}

params! {
    bool: Bool = |it| *it;
    i64: Int = |it| *it;
    u32: Int = |it| (*it).into();
    usize: Int = |it| (*it).try_into().unwrap_or(i64::MAX);
    Timestamp: Int = |it| it.as_microsecond();
    Duration: Int = |it| it.as_micros().try_into().unwrap_or(i64::MAX);
    f64: Real = |it| *it;
    str: Text = |it| it.into();
    String: Text = |it| it.into();
    [u8]: Bytes = |it| it.into();
    [u8; 16]: Bytes = |it| it.into();
    [u8; 32]: Bytes = |it| it.into();
    Vec<u8>: Bytes = |it| it.into();
    Vec<f32>: Vector = |it| vector_bytes(it).into();
    Vec<i64>: Ints = |it| it.into();
    Vec<String>: Texts = |it| it.into();
}

impl<T: Param + ?Sized> Param for &T {
    const KIND: Kind = T::KIND;

    fn value(&self) -> Value<'_> {
        T::value(self)
    }
}

impl<T: Param> Param for Option<T> {
    const KIND: Kind = T::KIND;

    fn value(&self) -> Value<'_> {
        self.as_ref().map_or(Value::Null(T::KIND), T::value)
    }
}

/// A statement's parameters, from `?1` on.
macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::storage::sql::Param::value(&$value)),*] };
}
pub(crate) use values;

/// As [`values`], to be kept.
macro_rules! owned {
    ($($value:expr),* $(,)?) => { vec![$($crate::storage::sql::Param::value(&$value).into_owned()),*] };
}
pub(crate) use owned;

pub fn vector_bytes(vector: &[f32]) -> Vec<u8> {
    vector.iter().flat_map(|it| it.to_le_bytes()).collect()
}

pub fn vector_from(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect()
}

/// Zero for vectors of two lengths.
pub fn dot(vector: &[f32], stored: &[u8]) -> f32 {
    let stored = stored.as_chunks().0;
    if stored.len() == vector.len() {
        vector.iter().zip(stored).map(|(a, b)| a * f32::from_le_bytes(*b)).sum()
    } else {
        0.0
    }
}
