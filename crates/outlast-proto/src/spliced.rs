//! Puts stored history, or an activity's input, into a response without decoding it.

use bytes::Bytes;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len};
use prost::{DecodeError, Message};

use crate::api::*;

/// A response whose `History` field is supplied as bytes that are already encoded.
#[derive(Debug, Default)]
pub struct Spliced<M> {
    pub message: M,
    /// In pieces, each of whole events.
    pub history: Option<Vec<Bytes>>,
}

/// A response that holds a `History`.
pub trait HoldsHistory: Message {
    /// The field numbers that lead to it, outermost first.
    const PATH: &[u32];
}

impl HoldsHistory for GetWorkflowExecutionHistoryResponse {
    const PATH: &[u32] = &[1];
}

impl HoldsHistory for GetWorkflowExecutionHistoryReverseResponse {
    const PATH: &[u32] = &[1];
}

impl HoldsHistory for PollWorkflowTaskQueueResponse {
    const PATH: &[u32] = &[8];
}

impl HoldsHistory for RespondWorkflowTaskCompletedResponse {
    const PATH: &[u32] = &[1, 8];
}

impl HoldsHistory for StartWorkflowExecutionResponse {
    const PATH: &[u32] = &[2, 8];
}

impl<M: HoldsHistory> Spliced<M> {
    pub fn encode(&self) -> Vec<u8> {
        encode_with(&self.message, &[(M::PATH, self.history.as_deref())])
    }
}

/// An activity's input and header, as its Scheduled event encodes them.
#[derive(Clone, PartialEq, Message)]
pub struct ActivityInput {
    #[prost(bytes = "bytes", optional, tag = 5)]
    header: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = 6)]
    payloads: Option<Bytes>,
}

impl ActivityInput {
    /// `history` is a `History` of one event. Gives nothing unless that is an `ActivityTaskScheduled`.
    pub fn in_event(history: Bytes) -> Option<Self> {
        #[derive(Message)]
        struct OneEvent(#[prost(message, optional, tag = 1)] Option<Scheduled>);
        #[derive(Message)]
        struct Scheduled(#[prost(message, optional, tag = 15)] Option<ActivityInput>);
        OneEvent::decode(history).ok()?.0?.0
    }
}

/// An activity task whose input is supplied as bytes that are already encoded.
pub struct SplicedActivity {
    pub message: PollActivityTaskQueueResponse,
    pub input: ActivityInput,
}

impl SplicedActivity {
    const HEADER: &[u32] = &[7];
    const PAYLOADS: &[u32] = &[8];

    pub fn encode(&self) -> Vec<u8> {
        let ActivityInput { header, payloads } = &self.input;
        let [header, payloads] = [header, payloads].map(|field| field.as_ref().map(std::slice::from_ref));
        encode_with(&self.message, &[(Self::HEADER, header), (Self::PAYLOADS, payloads)])
    }

    /// For a task that goes inside another response.
    pub fn decode(self) -> Result<PollActivityTaskQueueResponse, DecodeError> {
        Ok(PollActivityTaskQueueResponse {
            header: self.input.header.map(Header::decode).transpose()?,
            input: self.input.payloads.map(Payloads::decode).transpose()?,
            ..self.message
        })
    }
}

/// The field numbers that lead to a message field, and the pieces of its encoded value if it is set.
type Field<'a> = (&'a [u32], Option<&'a [Bytes]>);

/// Protobuf merges a message field that appears twice, so the fields can simply follow the rest.
fn encode_with(message: &impl Message, fields: &[Field]) -> Vec<u8> {
    let set_fields = fields.iter().filter_map(|&(path, pieces)| Some((path, pieces?)));
    let length_of = |pieces: &[Bytes]| pieces.iter().map(Bytes::len).sum::<usize>();
    let fields_length: usize =
        set_fields.clone().map(|(path, pieces)| nested_len(path, length_of(pieces))).sum();
    let mut out = Vec::with_capacity(message.encoded_len() + fields_length);
    message.encode_raw(&mut out);
    for (path, pieces) in set_fields {
        for (depth, &tag) in path.iter().enumerate() {
            encode_key(tag, WireType::LengthDelimited, &mut out);
            encode_varint(nested_len(&path[depth + 1..], length_of(pieces)) as u64, &mut out);
        }
        for piece in pieces {
            out.extend_from_slice(piece);
        }
    }
    out
}

/// The size of `innermost` bytes once they are wrapped in the fields of `path`.
fn nested_len(path: &[u32], innermost: usize) -> usize {
    path.iter().rev().fold(innermost, |len, &tag| key_len(tag) + encoded_len_varint(len as u64) + len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check<M: HoldsHistory + Default + PartialEq + std::fmt::Debug>(build: impl Fn(Option<History>) -> M) {
        let events = (1..200).map(|event_id| HistoryEvent { event_id, ..Default::default() }).collect();
        let history = History { events };
        let piece = |events: &[HistoryEvent]| History { events: events.to_vec() }.encode_to_vec().into();
        let spliced =
            Spliced { message: build(None), history: Some(history.events.chunks(70).map(piece).collect()) };
        assert_eq!(M::decode(spliced.encode().as_slice()).unwrap(), build(Some(history)));
    }

    #[test]
    fn an_activity_gets_the_input_and_header_of_its_event() {
        let payload = |data: &str| Payload { data: data.into(), ..Default::default() };
        let some_header = Header { fields: [("trace".to_owned(), payload("7"))].into() };
        let some_input = Payloads { payloads: vec![payload("a"), payload("b")] };
        let encoded = |attributes: EventKind| {
            let event = HistoryEvent { event_id: 5, attributes: Some(attributes), ..Default::default() };
            Bytes::from(History { events: vec![event] }.encode_to_vec())
        };
        for (header, input) in
            [(Some(some_header), Some(some_input)), (None, Some(Payloads::default())), (None, None)]
        {
            let scheduled = ActivityTaskScheduledEventAttributes {
                activity_id: "1".into(),
                header: header.clone(),
                input: input.clone(),
                ..Default::default()
            };
            let message = PollActivityTaskQueueResponse { attempt: 7, ..Default::default() };
            let expected = PollActivityTaskQueueResponse { header, input, ..message.clone() };
            let task = SplicedActivity {
                message,
                input: ActivityInput::in_event(encoded(scheduled.into())).unwrap(),
            };
            assert_eq!(PollActivityTaskQueueResponse::decode(task.encode().as_slice()).unwrap(), expected);
            assert_eq!(task.decode().unwrap(), expected);
        }
        assert_eq!(ActivityInput::in_event(encoded(TimerFiredEventAttributes::default().into())), None);
    }

    #[test]
    fn history_lands_in_its_field() {
        let task = |history| PollWorkflowTaskQueueResponse { history, attempt: 7, ..Default::default() };
        check(task);
        check(|history| GetWorkflowExecutionHistoryResponse { history, ..Default::default() });
        check(|history| GetWorkflowExecutionHistoryReverseResponse { history, ..Default::default() });
        check(|history| RespondWorkflowTaskCompletedResponse {
            workflow_task: Some(task(history)),
            ..Default::default()
        });
        check(|history| StartWorkflowExecutionResponse {
            eager_workflow_task: Some(task(history)),
            ..Default::default()
        });
    }
}
