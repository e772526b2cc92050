//! Lists and counts, of any kind of entity whose changes carry a visibility record.

use std::time::Duration;

use outlast_core::search::{Query, Value, VisibilityRecord};
use outlast_core::{Error, Kind, NamespaceKey, Result, require};
use outlast_proto::api::Payload;
use outlast_store::{Cursor, Search};
use prost::Message;

use crate::host::Shared;

#[derive(Debug)]
pub struct Listed {
    pub visibility_records: Vec<VisibilityRecord>,
    /// Empty on the last page.
    pub next_page_token: Vec<u8>,
}

#[derive(Debug)]
pub struct Counted {
    pub count: i64,
    /// The largest first. An entity that lacks the attribute is in none.
    pub groups: Vec<(Payload, i64)>,
}

#[derive(Message)]
struct PageToken {
    #[prost(message, optional, tag = 1)]
    cursor: Option<Cursor>,
    /// A cursor means nothing in another order.
    #[prost(string, tag = 2)]
    order: String,
}

impl Shared {
    /// A `page_size` of zero, or over the limit, is the limit.
    pub async fn list(
        &self,
        namespace: NamespaceKey,
        kind: Kind,
        query: Query,
        page_size: i32,
        page_token: &[u8],
    ) -> Result<Listed> {
        require!(query.group.is_none(), "invalid query: GROUP BY is for counts, not for lists");
        let most = self.limits.list_page_rows.max(1);
        let limit = usize::try_from(page_size).ok().filter(|size| (1..most).contains(size)).unwrap_or(most);
        let order: String =
            query.order.iter().map(|(field, direction)| format!("{} {direction:?},", field.name)).collect();
        let after =
            PageToken::decode(page_token).ok().filter(|token| token.order == order).and_then(|it| it.cursor);
        require!(
            page_token.is_empty() || after.is_some(),
            "next_page_token is not from a list in this order"
        );

        let page = self.in_time(self.store.list(Search { namespace, kind, query, limit }, after)).await?;
        let token = page.next.map(|cursor| PageToken { cursor: Some(cursor), order }.encode_to_vec());
        Ok(Listed { visibility_records: page.visibility_records, next_page_token: token.unwrap_or_default() })
    }

    /// Any `ORDER BY` is ignored, so that a list's query can be counted as it is.
    pub async fn count(&self, namespace: NamespaceKey, kind: Kind, query: Query) -> Result<Counted> {
        let limit = self.limits.count_groups;
        let tally = self.in_time(self.store.count(Search { namespace, kind, query, limit })).await?;
        require!(
            tally.groups.len() <= limit,
            "GROUP BY gives more than the limit of {limit} groups; narrow the query"
        );
        let mut groups = Vec::from_iter(tally.groups);
        groups.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let groups = groups.into_iter().filter_map(|(value, count)| {
            let value = match Value::decode([value.as_slice()].into_iter())? {
                Value::KeywordList(mut member) => Value::Keyword(member.pop()?),
                value => value,
            };
            Some((value.into_payload(), count as i64))
        });
        Ok(Counted { count: tally.total as i64, groups: groups.collect() })
    }

    pub async fn in_time<T>(&self, search: impl Future<Output = outlast_store::Result<T>>) -> Result<T> {
        let limit = Duration::from_millis(self.limits.query_ms as u64);
        let Ok(answer) = tokio::time::timeout(limit, search).await else {
            return Err(Error::DeadlineExceeded(format!(
                "the query was stopped at the limit of {limit:?}; narrow it by time, status, type or a custom attribute"
            )));
        };
        Ok(answer?)
    }
}
