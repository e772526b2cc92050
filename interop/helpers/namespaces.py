"""Sets a namespace's limits, and tells which of them refused a call."""

from temporalio.api.errordetails.v1 import ResourceExhaustedFailure
from temporalio.service import RPCError, RPCStatusCode


async def set_data(hand, **data):
    data = {f"outlast.{key}": str(value) for key, value in data.items()}
    await hand.call("update_namespace", update_info={"data": data})


async def refusal_of(call):
    """The cause for which the call was limited, if it was."""
    try:
        await call
    except RPCError as error:
        assert error.status == RPCStatusCode.RESOURCE_EXHAUSTED, error.message
        failure = ResourceExhaustedFailure()
        assert error.grpc_status.details[0].Unpack(failure)
        return failure.DESCRIPTOR.fields_by_name["cause"].enum_type.values_by_number[failure.cause].name
    return None
