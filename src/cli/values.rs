//! Parsers for flag values.

use std::ffi::OsStr;
use std::marker::PhantomData;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};

use crate::names::Named;

/// Parses a [`Named`] enum in any letter case, and lists its names in help and completions.
pub fn named<T: Named>() -> impl TypedValueParser<Value = T> {
    NamedParser(PhantomData)
}

#[derive(Clone)]
struct NamedParser<T>(PhantomData<T>);

impl<T: Named> TypedValueParser for NamedParser<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        StringValueParser::new().try_map(|text| text.parse::<T>()).parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(T::NAMES.iter().map(PossibleValue::new)))
    }
}
