//! Helpers for minijinja's `Value`. Records are held in it because it keeps the order of a map's
//! keys, and a template writes a tool's schema in that order.

use minijinja::Value;
use minijinja::value::ValueKind;

/// The value under `key`, unless it is missing or null.
pub(crate) fn get(map: &Value, key: &str) -> Option<Value> {
    map.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// The keys and values of a map, in order. Any other value has none.
pub(crate) fn entries(map: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    let map = map.as_object().filter(|_| map.kind() == ValueKind::Map);
    map.and_then(|map| map.try_iter_pairs()).into_iter().flatten()
}

/// `map` with `value` under `key`, or with no such key if `value` is null.
pub(crate) fn with_entry(map: &Value, key: &str, value: Value) -> Value {
    let removed = value.is_none().then_some(key);
    let all = entries(map).chain([(key.into(), value)]);
    Value::from_pairs(all.filter(|(key, _)| removed.is_none() || key.as_str() != removed))
}

/// `value` with each string in it replaced by what `change` makes of it, if anything.
pub(crate) fn map_strings(value: &Value, change: &mut impl FnMut(&str) -> Option<String>) -> Value {
    match value.kind() {
        ValueKind::Map => Value::from_pairs(
            entries(value)
                .map(|(key, item)| (map_strings(&key, change), map_strings(&item, change))),
        ),
        ValueKind::Seq => {
            value.try_iter().into_iter().flatten().map(|item| map_strings(&item, change)).collect()
        }
        _ => value.as_str().and_then(change).map_or_else(|| value.clone(), Value::from),
    }
}

/// The text of a string, a number or a boolean. A column of labels is often one of the last two.
pub(crate) fn as_text(value: &Value) -> Option<String> {
    match value.kind() {
        ValueKind::String | ValueKind::Number => Some(value.to_string()),
        ValueKind::Bool => Some(value.is_true().to_string()),
        _ => None,
    }
}
