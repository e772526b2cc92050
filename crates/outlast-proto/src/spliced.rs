//! Puts stored history into a response without decoding it.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len};

use crate::api::*;

/// A response whose `History` field is supplied as bytes that are already encoded.
#[derive(Debug, Default)]
pub struct Spliced<M> {
    pub message: M,
    pub history: Option<Bytes>,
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
    /// Protobuf merges a message field that appears twice, so the history can simply follow the rest.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.message.encode_to_vec();
        if let Some(history) = &self.history {
            out.reserve(nested_len(M::PATH, history.len()));
            for (depth, &tag) in M::PATH.iter().enumerate() {
                encode_key(tag, WireType::LengthDelimited, &mut out);
                encode_varint(nested_len(&M::PATH[depth + 1..], history.len()) as u64, &mut out);
            }
            out.extend_from_slice(history);
        }
        out
    }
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
        let spliced = Spliced { message: build(None), history: Some(history.encode_to_vec().into()) };
        assert_eq!(M::decode(spliced.encode().as_slice()).unwrap(), build(Some(history)));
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
