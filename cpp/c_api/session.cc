// The C functions behind custom_ops/native/session.py.
#include "c_api/status.h"
#include "ort/experts/session_experts.h"
#include "ort/session/handle_table.h"
#include "ort/session/run_request.h"
#include "ort/session/session_handle.h"

using qmoe::RunRequest;
using qmoe::SessionHandle;
using qmoe::Status;
using Sessions = qmoe::HandleTable<SessionHandle>;
using Requests = qmoe::HandleTable<const RunRequest>;

QMOE_EXPORT int64_t QmoeSessionCreate(Status* status) {
  return catch_into(status, [] { return Sessions::add(std::make_shared<SessionHandle>()); });
}

QMOE_EXPORT void QmoeSessionFree(int64_t session) { Sessions::remove(session); }

// Moves the error of the latest failed run into `status`, which stays `ok` if there is none.
QMOE_EXPORT void QmoeSessionTakeError(int64_t session, Status* status) {
  catch_into(status, [&] {
    if (const auto error = Sessions::get(session)->take_error()) status->set(error->code(), error->what());
  });
}

// Fails with `unsupported`, and the reason as the message, if the graph cannot run ragged batches.
QMOE_EXPORT void QmoeSessionCheckRaggedSupport(int64_t session, Status* status) {
  catch_into(status, [&] {
    const std::string reason = Sessions::get(session)->get_ragged_unsupported_reason();
    if (!reason.empty()) status->set(qmoe::ErrorCode::unsupported, reason);
  });
}

QMOE_EXPORT int64_t QmoeSessionReserve(int64_t session, int64_t bytes, Status* status) {
  return catch_into(status, [&] { return Sessions::get(session)->get_experts()->pool.reserve(bytes); });
}

QMOE_EXPORT void QmoeSessionLoadAllExperts(int64_t session, int thread_count, Status* status) {
  catch_into(status, [&] {
    qmoe::TemporaryThreadPool threads(thread_count);
    Sessions::get(session)->get_experts()->pool.load_all(threads);
  });
}

QMOE_EXPORT void QmoeSessionGetExpertCacheStats(int64_t session, qmoe::ExpertCacheStats* stats,
                                                Status* status) {
  catch_into(status, [&] { *stats = Sessions::get(session)->get_experts()->pool.get_stats(); });
}

QMOE_EXPORT int64_t QmoeGetMinExpertCacheBytes(int64_t expert_bytes) {
  return qmoe::ExpertCache::get_min_bytes(expert_bytes);
}

// Copies both arrays. The sequences' caches must outlive every run that uses the request.
QMOE_EXPORT int64_t QmoeRequestCreate(const qmoe::SequenceInput* sequences, size_t sequence_count,
                                      const int64_t* top_logits, size_t top_logits_count, Status* status) {
  return catch_into(status, [&] {
    return Requests::add(std::make_shared<const RunRequest>(std::span(sequences, sequence_count),
                                                            std::span(top_logits, top_logits_count)));
  });
}

QMOE_EXPORT void QmoeRequestFree(int64_t request) { Requests::remove(request); }
