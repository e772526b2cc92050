//! Reads rows, on one connection.

use super::layout;
use super::pool::{Request, Session};
use crate::row::{Row, row};
use crate::table::entity;
use crate::{Keys, Lookup, Output, Result, Select, Table};

/// So that each statement is short, and one that nobody waits for soon ends by itself.
const COUNTED_AT_ONCE: usize = 100_000;

/// Gives the rows of each select.
pub async fn select_all(session: &mut Session, selects: Vec<Select>) -> Result<Vec<Vec<Row>>> {
    let is_long = |select: &Select| select.output == Output::Count && select.limit > COUNTED_AT_ONCE;
    if !selects.iter().any(is_long) {
        return in_one_message(session, &selects).await;
    }
    // Where the first part of each count ends. Most have no other part.
    let ends = in_one_message(session, &Vec::from_iter(selects.iter().map(row_after_first_part))).await?;
    let (firsts, rests): (Vec<_>, Vec<_>) = selects.into_iter().zip(ends).map(split).unzip();
    let mut answers = in_one_message(session, &firsts).await?;
    for (answer, mut rest) in answers.iter_mut().zip(rests) {
        while let Some(uncounted) = rest {
            let end = in_one_message(session, &[row_after_first_part(&uncounted)]).await?.remove(0);
            let limit = uncounted.limit;
            let (part, later) = split((uncounted, end));
            let count = in_one_message(session, &[part]).await?[0][0].int(0);
            answer[0] = row![(answer[0].int(0) + count).min(super::at_most(limit))];
            rest = later;
        }
    }
    Ok(answers)
}

fn row_after_first_part(count: &Select) -> Select {
    let is_large = matches!(
        count.table,
        Table::Entities | Table::Patches | Table::History | Table::VisibilityRecords | Table::Log
    );
    let output = if is_large { Output::WithoutLastColumn } else { Output::Rows };
    Select { filters: Vec::new(), ..count.clone() }.offset(COUNTED_AT_ONCE).limit(1).output(output)
}

/// Splits a count of a range at a row, if there is one.
fn split((select, row): (Select, Vec<Row>)) -> (Select, Option<Select>) {
    match (&select.keys, row.first()) {
        (Keys::Range(keys), Some(row)) if select.output == Output::Count => {
            let middle = row.first(select.table.key_columns());
            let part = |keys| Select { keys: Keys::Range(keys), ..select.clone() };
            (part(keys.start.clone()..middle.clone()), Some(part(middle..keys.end.clone())))
        }
        _ => (select, None),
    }
}

async fn in_one_message(session: &mut Session, selects: &[Select]) -> Result<Vec<Vec<Row>>> {
    let mut answers = vec![Vec::new(); selects.len()];
    if selects.is_empty() {
        return Ok(answers);
    }
    let statements =
        Vec::from_iter(selects.iter().enumerate().map(|(place, select)| layout::statement(select, place)));
    for mut row in session.ask(Request::Read(statements.join("; "))).await? {
        let place = row.int(0) as usize;
        row.0.remove(0);
        answers[place].push(layout::read_row(&selects[place], row));
    }
    Ok(answers)
}

/// Gives the rows of each entity.
pub async fn entities(session: &mut Session, lookups: Vec<Lookup>) -> Result<Vec<Vec<Row>>> {
    // The columns of `Connection::load`, after those of the entity.
    const PATCH_NUMBER: usize = entity::STATE + 1;
    const PATCH: usize = PATCH_NUMBER + 1;
    const PLACE: usize = PATCH + 1;
    let request = lookups.iter().map(|lookup| match lookup {
        Lookup::RowId(row_id) => row![Vec::new(), *row_id],
        Lookup::Alias(key) => row![layout::id(Table::Aliases, &key.0), None::<i64>],
    });
    let mut rows = session.ask(Request::Load(request.collect())).await?;
    rows.sort_by_key(|row| row.maybe_int(PATCH_NUMBER));
    let mut found = vec![Vec::new(); lookups.len()];
    for mut row in rows {
        let rows = &mut found[row.int(PLACE) as usize - 1];
        let number = row.maybe_int(PATCH_NUMBER);
        let patch = number.map(|number| row![row.int(entity::ROW_ID), number, row.take_bytes(PATCH)]);
        if rows.is_empty() {
            row.0.truncate(PATCH_NUMBER);
            rows.push(row);
        }
        rows.extend(patch);
    }
    Ok(found)
}
