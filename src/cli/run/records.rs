//! Studies' JSON records as one flat table, for CSV.

use serde_json::{Map, Value};

use crate::report::{Cell, Table};

/// A row for each record, given with its study's number. Nested fields get joined names, and a
/// record that lists objects, such as candidates, gives a row for each of the first such list.
pub fn table(records: impl IntoIterator<Item = (u32, Value)>) -> Table {
    let mut rows = Vec::new();
    for (study, record) in records {
        let mut row = Map::from_iter([("study".to_owned(), study.into())]);
        flatten("", &record, &mut row);
        let mut lists = record.as_object().into_iter().flat_map(Map::values).filter_map(Value::as_array);
        match lists.find(|list| list.first().is_some_and(Value::is_object)) {
            Some(items) => rows.extend(items.iter().map(|item| {
                let mut row = row.clone();
                flatten("", item, &mut row);
                row
            })),
            None => rows.push(row),
        }
    }
    let columns: Map<String, Value> =
        rows.iter().flat_map(Map::keys).map(|name| (name.clone(), Value::Null)).collect();
    let mut table = Table::new(columns.keys());
    for row in &rows {
        table.row(columns.keys().map(|name| row.get(name).map_or_else(Cell::default, cell)));
    }
    table
}

fn flatten(name: &str, value: &Value, row: &mut Map<String, Value>) {
    match value {
        Value::Object(fields) => {
            let joined =
                |field: &str| if name.is_empty() { field.to_owned() } else { format!("{name}_{field}") };
            fields.iter().for_each(|(field, value)| flatten(&joined(field), value, row));
        }
        Value::Array(_) => {}
        _ => _ = row.insert(name.to_owned(), value.clone()),
    }
}

fn cell(value: &Value) -> Cell {
    match value {
        Value::String(text) => text.into(),
        Value::Bool(switch) => (*switch).into(),
        _ => value.as_f64().into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unlike_records_share_one_set_of_columns() {
        let records = [
            (1, json!({"swept": {"tp": "2"}, "fits": true})),
            (2, json!({"n": 5, "list": [{"a": 1}, {"a": 2}]})),
        ];
        assert_eq!(table(records).csv(), "study,swept_tp,fits,n,a\n1,2,yes,,\n2,,,5,1\n2,,,5,2\n");
    }
}
