//! The grammar of queries, and the checks on their names and types.

use std::ops::Range;

use outlast_proto::api::IndexedValueType as Type;

use super::text::{self, Pattern};
use super::tokens::{Token, Tokens};
use super::visibility::{encode, encode_integer};
use super::*;

const DEPTH_MAX: usize = 64;
const ORDER_FIELDS_MAX: usize = 8;

/// What queries about one kind of entity may say.
pub struct AttributeSchema {
    /// Whether this kind has the built-in and custom attributes, beside the names below.
    pub has_search_attributes: bool,
    /// Other names for system attributes, as in `("ScheduleId", "WorkflowId")`.
    pub synonyms: &'static [(&'static str, &'static str)],
    /// Attributes that only this kind has.
    pub attributes: &'static [(&'static str, Type)],
    /// The values of `ExecutionStatus`, which the API numbers from 1.
    pub statuses: &'static [&'static str],
}

impl Query {
    /// The empty query matches everything.
    pub fn parse(
        text: &str,
        schema: &AttributeSchema,
        namespace: &Namespace,
        limits: &Limits,
    ) -> Result<Self> {
        let bytes = text.len();
        let limit = limits.query_bytes;
        require!(bytes <= limit, "the query has {bytes} bytes, and the limit is {limit}");
        Parser { tokens: Tokens::new(text)?, schema, namespace, depth: 0 }.query()
    }
}

struct Parser<'a> {
    tokens: Tokens<'a>,
    schema: &'a AttributeSchema,
    namespace: &'a Namespace,
    depth: usize,
}

impl Parser<'_> {
    fn query(mut self) -> Result<Query> {
        let mut query = Query::default();
        let mut has_ended = self.ending(&mut query)?;
        if !has_ended && *self.tokens.peek() != Token::End {
            let is_negated = false;
            query.filter = self.alternatives(is_negated)?;
            has_ended = self.ending(&mut query)?;
        }
        match self.tokens.peek() {
            Token::End => Ok(query),
            _ if self.tokens.sees("LIMIT") => Err(self.tokens.error("there is no LIMIT; set a page size")),
            _ if has_ended => Err(self.tokens.error("expected the end of the query")),
            _ => Err(self.tokens.error("expected AND, OR, ORDER BY, GROUP BY or the end of the query")),
        }
    }

    /// Parses `GROUP BY` or `ORDER BY`. Gives whether either was there.
    fn ending(&mut self, query: &mut Query) -> Result<bool> {
        if self.tokens.take("GROUP BY") {
            let at = self.tokens.place();
            let field = self.field()?;
            if !matches!(field.kind, Type::Keyword | Type::KeywordList | Type::Bool) {
                return Err(self.misuse(at, &field, "GROUP BY"));
            }
            query.group = Some(field);
        } else if self.tokens.take("ORDER BY") {
            while query.order.is_empty() || self.tokens.take(",") {
                if query.order.len() == ORDER_FIELDS_MAX {
                    return Err(self
                        .tokens
                        .error(format!("ORDER BY takes at most {ORDER_FIELDS_MAX} attributes")));
                }
                let field = self.field()?;
                let descends = !self.tokens.take("ASC") && self.tokens.take("DESC");
                query
                    .order
                    .push((field, if descends { Direction::Descending } else { Direction::Ascending }));
            }
        }
        Ok(query.group.is_some() || !query.order.is_empty())
    }

    /// Under a negation, `AND` and `OR` change places, so that only conditions are ever negated.
    fn alternatives(&mut self, is_negated: bool) -> Result<Filter> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.tokens.take("OR") {
            let mut parts = Vec::new();
            while parts.is_empty() || self.tokens.take("AND") {
                parts.push(self.part(is_negated)?);
            }
            alternatives.push(join(parts, !is_negated));
        }
        Ok(join(alternatives, is_negated))
    }

    fn part(&mut self, mut is_negated: bool) -> Result<Filter> {
        while self.tokens.take("NOT") {
            is_negated = !is_negated;
        }
        if !self.tokens.sees("(") {
            return self.condition(is_negated).map(Filter::Is);
        }
        if self.depth == DEPTH_MAX {
            return Err(self.tokens.error(format!("brackets may nest at most {DEPTH_MAX} deep")));
        }
        self.tokens.skip();
        self.depth += 1;
        let filter = self.alternatives(is_negated)?;
        self.depth -= 1;
        self.tokens.require(")")?;
        Ok(filter)
    }

    fn condition(&mut self, mut is_negated: bool) -> Result<Condition> {
        let field = self.field()?;
        if self.tokens.take("IS") {
            // `IS NULL` is the negation of the test.
            is_negated ^= !self.tokens.take("NOT");
            self.tokens.require("NULL")?;
            return Ok(Condition { field, test: Test::Present, is_negated });
        }
        is_negated ^= self.tokens.take("NOT");
        let at = self.tokens.place();
        let operators = ["=", "==", "!=", "<>", "<", "<=", ">", ">=", "BETWEEN", "IN", "STARTS_WITH", "LIKE"];
        let operator =
            operators.into_iter().find(|operator| self.tokens.take(operator)).ok_or_else(|| {
                self.tokens.error("expected =, !=, <, <=, >, >=, BETWEEN, IN, STARTS_WITH, LIKE or IS NULL")
            })?;
        is_negated ^= matches!(operator, "!=" | "<>");
        let is_status = field.name == "ExecutionStatus";
        let is_keyword = matches!(field.kind, Type::Keyword | Type::KeywordList) && !is_status;
        let test = match (operator, field.kind) {
            ("=" | "==" | "!=" | "<>" | "IN", Type::Text) => {
                Test::Phrases(self.one_or_list(operator, Self::phrases)?.concat())
            }
            ("=" | "==" | "!=" | "<>" | "IN", _) => {
                let mut ranges = self.one_or_list(operator, |this| this.value(&field))?;
                ranges.retain(|range| !range.is_empty());
                ranges.sort_by(|a, b| a.start.cmp(&b.start));
                ranges.dedup();
                Test::Within(ranges)
            }
            ("LIKE", Type::Text) => Test::Like(Pattern::new(&text::fold(&self.text()?))),
            ("LIKE", _) if is_keyword => Test::Like(Pattern::new(&self.text()?)),
            ("STARTS_WITH", _) if is_keyword => Test::Within(vec![starting_with(field.kind, &self.text()?)]),
            ("LIKE" | "STARTS_WITH", _) | (_, Type::Text | Type::KeywordList) => {
                return Err(self.misuse(at, &field, operator));
            }
            _ => Test::Within(vec![self.range(operator, &field)?]),
        };
        let condition = Condition { field, test, is_negated };
        Ok(if is_status { self.by_status_names(condition) } else { condition })
    }

    fn one_or_list<T>(&mut self, operator: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if operator != "IN" {
            return Ok(vec![item(self)?]);
        }
        self.tokens.require("(")?;
        let mut items = Vec::new();
        while items.is_empty() || self.tokens.take(",") {
            items.push(item(self)?);
        }
        self.tokens.require(")")?;
        Ok(items)
    }

    fn range(&mut self, operator: &str, field: &Field) -> Result<Range<Vec<u8>>> {
        let all = every(if field.name == "ExecutionStatus" { Type::Int } else { field.kind });
        let value = self.value(field)?;
        Ok(match operator {
            "<" => all.start..value.start,
            "<=" => all.start..value.end,
            ">" => value.end..all.end,
            ">=" => value.start..all.end,
            _between => {
                self.tokens.require("AND")?;
                value.start..self.value(field)?.end
            }
        })
    }

    /// Statuses compare by number, and are stored by name. Naming each also lets `!=` use an index.
    fn by_status_names(&self, condition: Condition) -> Condition {
        let Condition { field, test: Test::Within(numbers), is_negated } = condition else {
            return condition;
        };
        let is_wanted = |number| {
            numbers.iter().any(|range| range.contains(&encode_integer(Type::Int, number))) != is_negated
        };
        let mut names: Vec<_> =
            (1..).zip(self.schema.statuses).filter(|(number, _)| is_wanted(*number)).collect();
        names.sort_by_key(|(_, name)| *name);
        let ranges = names.iter().map(|(_, name)| only(encode(Type::Keyword, name.as_bytes())));
        Condition { field, test: Test::Within(ranges.collect()), is_negated: false }
    }

    fn value(&mut self, field: &Field) -> Result<Range<Vec<u8>>> {
        let (text, is_quoted) = match self.tokens.peek() {
            Token::Text(text) => (text.as_str(), true),
            _ if self.tokens.sees("NULL") => return Err(self.tokens.error("write IS NULL or IS NOT NULL")),
            Token::Word(text) => (*text, false),
            _ => return Err(self.tokens.error("expected a value")),
        };
        let range = match field.name.as_str() {
            "ExecutionStatus" => self.status(text).map(|number| only(encode_integer(Type::Int, number))),
            _ => literal::equals(field, text, is_quoted).map_err(str::to_owned),
        };
        let range = range.map_err(|wanted| self.tokens.error(format!("{} takes {wanted}", field.name)))?;
        self.tokens.skip();
        Ok(range)
    }

    /// Takes `TimedOut`, `timed_out`, `WORKFLOW_EXECUTION_STATUS_TIMED_OUT` or the number.
    fn status(&self, text: &str) -> Result<i64, String> {
        let plain = text.replace(['_', '-', ' '], "").to_lowercase().replace("cancelled", "canceled");
        let plain = plain.rsplit("executionstatus").next().unwrap_or_default();
        let statuses = self.schema.statuses;
        // Nothing has the status 0, but programs loop over the API's enum.
        let found = std::iter::once((0, &"Unspecified"))
            .chain((1..).zip(statuses))
            .find(|(number, name)| name.eq_ignore_ascii_case(plain) || text.parse() == Ok(*number));
        found.map(|(number, _)| number).ok_or_else(|| format!("one of {}", statuses.join(", ")))
    }

    fn text(&mut self) -> Result<String> {
        let Token::Text(text) = self.tokens.peek().clone() else {
            return Err(self.tokens.error("expected a value in quotes"));
        };
        self.tokens.skip();
        Ok(text)
    }

    /// Spaces separate alternatives. Other signs separate the words of one phrase.
    fn phrases(&mut self) -> Result<Vec<Vec<String>>> {
        let at = self.tokens.place();
        let text = self.text()?;
        let phrases: Vec<_> =
            text.split_whitespace().map(text::words).filter(|words| !words.is_empty()).collect();
        if phrases.is_empty() {
            Err(self.tokens.error_at(at, "there is no word to look for"))
        } else {
            Ok(phrases)
        }
    }

    fn field(&mut self) -> Result<Field> {
        let name = match self.tokens.peek() {
            Token::Word(name) => *name,
            Token::Name(name) => name.as_str(),
            _ => return Err(self.tokens.error("expected the name of a search attribute")),
        };
        // As in Temporal, a predefined name may leave out its first word.
        let field = self.resolve(name).or_else(|| self.resolve(&format!("Temporal{name}")));
        let field = field.ok_or_else(|| self.tokens.error(self.unknown(name)))?;
        self.tokens.skip();
        Ok(field)
    }

    fn resolve(&self, name: &str) -> Option<Field> {
        let AttributeSchema { has_search_attributes, synonyms, attributes, .. } = self.schema;
        let shared = find(SYSTEM, name).or(self.namespace.search_attribute(name));
        if let Some(kind) = find(attributes, name).or(shared.filter(|_| *has_search_attributes)) {
            return Some(Field::new(name, kind));
        }
        synonyms.iter().find(|(synonym, _)| *synonym == name).map(|(_, name)| Field::system(name).clone())
    }

    fn unknown(&self, name: &str) -> String {
        let AttributeSchema { has_search_attributes, synonyms, attributes, .. } = self.schema;
        let own = synonyms.iter().map(|(name, _)| *name).chain(attributes.iter().map(|(name, _)| *name));
        let built_in = SYSTEM.iter().chain(PREDEFINED).map(|(name, _)| *name);
        let shared = self.namespace.search_attributes.keys().map(String::as_str).chain(built_in);
        let known = own.chain(shared.filter(|_| *has_search_attributes));
        let name = &name[..name.floor_char_boundary(100)];
        let typed = name.replace('_', "").to_lowercase();
        // The part counts as close to the whole, as `Status` is to `ExecutionStatus`.
        let distance = |known: &&str| {
            let known = known.replace('_', "").to_lowercase();
            let edits = strsim::osa_distance(&typed, &known);
            (if known.ends_with(&typed) { edits.min(2) } else { edits }, edits)
        };
        let nearest = known.min_by_key(distance).unwrap_or_default();
        format!("there is no search attribute {name}; the nearest is {nearest}")
    }

    fn misuse(&self, at: usize, field: &Field, operator: &str) -> Error {
        let kind = if field.name == "ExecutionStatus" {
            "a status".into()
        } else {
            format!("of type {:?}", field.kind)
        };
        self.tokens.error_at(at, format!("{operator} does not apply to {}, which is {kind}", field.name))
    }
}

/// Joins the parts into one flat filter, so that a store sees all the conditions that must hold together.
fn join(parts: Vec<Filter>, needs_all: bool) -> Filter {
    let parts = parts.into_iter().flat_map(|part| match (part, needs_all) {
        (Filter::All(inner), true) | (Filter::Any(inner), false) => inner,
        (part, _) => vec![part],
    });
    match <[_; 1]>::try_from(parts.collect::<Vec<_>>()) {
        Ok([only]) => only,
        Err(parts) if needs_all => Filter::All(parts),
        Err(parts) => Filter::Any(parts),
    }
}
