/* A stand-in for libnccl, for machines without a GPU. It proves meshkit's side of the calls, and nothing of NCCL's.
 *
 * It is compiled against NVIDIA's nccl.h, so signatures, constants and the config's layout are the real ones.
 * Ranks exchange their buffers as files in $STAND_IN_DIRECTORY. Like a GPU it works after the call has returned:
 * here, whenever it is polled. $STAND_IN_FAULT selects a misbehaviour.
 */
#include <math.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER };
enum { MOST_CALLS = 4096, POLLS_IN_PROGRESS = 2 };

struct Call {
  enum Kind kind;
  const void *send;
  char *receive;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int root, sent;
  cudaStream_t stream;
};

struct ncclComm {
  char name[33];
  int rank, size, joined, busy_polls, aborted;
  int queued, done;
  struct Call calls[MOST_CALLS];
};

static ncclComm_t latest;
static int group_depth;
static const char *last_error = "";

static int fault(const char *name) {
  const char *chosen = getenv("STAND_IN_FAULT");
  return chosen && !strcmp(chosen, name);
}

static void note(const char *event) {
  char path[4096];
  snprintf(path, sizeof path, "%s/log-%d", getenv("STAND_IN_DIRECTORY"), getpid());
  FILE *log = fopen(path, "a");
  fprintf(log, "%s\n", event);
  fclose(log);
}

static ncclResult_t fail(ncclResult_t result, const char *why) {
  last_error = why;
  return result;
}

static char *path_of(ncclComm_t comm, int call, int rank) {
  static char path[4096];
  snprintf(path, sizeof path, "%s/%s-%d-%d", getenv("STAND_IN_DIRECTORY"), comm->name, call, rank);
  return path;
}

static void publish(ncclComm_t comm, int call, const void *data, size_t size) {
  char draft[4200];
  snprintf(draft, sizeof draft, "%s.draft", path_of(comm, call, comm->rank));
  FILE *file = fopen(draft, "w");
  fwrite(data, 1, size, file);
  fclose(file);
  rename(draft, path_of(comm, call, comm->rank));
}

static int all_published(ncclComm_t comm, int call) {
  for (int rank = 0; rank < comm->size; rank++)
    if (access(path_of(comm, call, rank), F_OK)) return 0;
  return 1;
}

static void fetch(ncclComm_t comm, int rank, size_t offset, size_t size, void *into) {
  FILE *file = fopen(path_of(comm, comm->done, rank), "r");
  fseek(file, offset, SEEK_SET);
  if (fread(into, 1, size, file) != size) abort();
  fclose(file);
}

#define EACH_TYPE(X) \
  X(ncclInt8, int8_t) X(ncclUint8, uint8_t) X(ncclInt32, int32_t) X(ncclUint32, uint32_t) X(ncclInt64, int64_t) \
  X(ncclUint64, uint64_t) X(ncclFloat16, _Float16) X(ncclFloat32, float) X(ncclFloat64, double)

static size_t width(ncclDataType_t type) {
#define X(name, ctype) if (type == name) return sizeof(ctype);
  EACH_TYPE(X)
#undef X
  return type == ncclBfloat16 ? 2 : 0;
}

static long double load(ncclDataType_t type, const char *at) {
#define X(name, ctype) if (type == name) return *(const ctype *)at;
  EACH_TYPE(X)
#undef X
  float number = 0; /* bfloat16 is the upper half of a float */
  memcpy((char *)&number + 2, at, 2);
  return number;
}

static void store(ncclDataType_t type, char *at, long double value) {
#define X(name, ctype) if (type == name) { *(ctype *)at = value; return; }
  EACH_TYPE(X)
#undef X
  float number = value;
  memcpy(at, (char *)&number + 2, 2);
}

static void reduce(ncclComm_t comm, struct Call *call, size_t offset) {
  size_t item = width(call->type), size = call->count * item;
  char *parts = malloc(size * comm->size);
  for (int rank = 0; rank < comm->size; rank++) fetch(comm, rank, offset, size, parts + rank * size);
  for (size_t at = 0; at < size; at += item) {
    long double total = load(call->type, parts + at);
    for (int rank = 1; rank < comm->size; rank++) {
      long double next = load(call->type, parts + rank * size + at);
      /* fmin and fmax ignore a NaN, as NCCL's do. */
      total = call->op == ncclProd  ? total * next
              : call->op == ncclMin ? fminl(total, next)
              : call->op == ncclMax ? fmaxl(total, next)
                                    : total + next;
    }
    store(call->type, call->receive + at, call->op == ncclAvg ? total / comm->size : total);
  }
  free(parts);
}

/* What the GPU would do. Returns whether all the work on the stream is done. */
int stand_in_work(cudaStream_t stream) {
  ncclComm_t comm = latest;
  if (comm && comm->busy_polls) abort(); /* an event recorded now would come before the kernels */
  for (; comm && !comm->aborted && comm->done < comm->queued; comm->done++) {
    struct Call *call = &comm->calls[comm->done % MOST_CALLS];
    size_t size = call->count * width(call->type);
    if (call->stream != stream) return 1;
    if (fault("dies at work")) raise(SIGKILL);
    if (fault("stalls at work")) return 0;
    if (!call->sent++) publish(comm, comm->done, call->send, size * (call->kind == REDUCE_SCATTER ? comm->size : 1));
    if (!all_published(comm, comm->done)) return 0;
    if (call->kind == ALL_REDUCE || (call->kind == REDUCE && call->root == comm->rank)) reduce(comm, call, 0);
    if (call->kind == REDUCE_SCATTER) reduce(comm, call, size * comm->rank);
    if (call->kind == BROADCAST) fetch(comm, call->root, 0, size, call->receive);
    for (int rank = 0; call->kind == ALL_GATHER && rank < comm->size; rank++)
      fetch(comm, rank, 0, size, call->receive + rank * size);
  }
  return 1;
}

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE - fault("is older");
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : result == ncclRemoteError ? "remote error" : "other error";
}

const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  if (fault("has no id")) return fail(ncclSystemError, "Bootstrap : no socket interface found");
  if (fault("is late with the id")) sleep(3);
  if (fault("dies before the id")) raise(SIGKILL);
  memset(id, 0, sizeof *id); /* the real one has NULs too, so the name goes last */
  return getrandom(id->internal + NCCL_UNIQUE_ID_BYTES - 16, 16, 0) == 16 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  ncclConfig_t usual = NCCL_CONFIG_INITIALIZER;
  if (config->size != offsetof(ncclConfig_t, netName) + sizeof usual.netName || config->magic != usual.magic ||
      config->version != NCCL_VERSION(2, 17, 0) || config->blocking != 0 ||
      config->cgaClusterSize != usual.cgaClusterSize || config->minCTAs != usual.minCTAs ||
      config->maxCTAs != usual.maxCTAs || config->netName != usual.netName)
    return fail(ncclInvalidArgument, "the config is not 2.17's, non-blocking and otherwise unset");
  if (fault("cannot start")) return fail(ncclInvalidUsage, "Error: network IB not found.");
  ncclComm_t comm = *made = calloc(1, sizeof *comm);
  for (int i = 0; i < 16; i++) sprintf(comm->name + 2 * i, "%02hhx", id.internal[NCCL_UNIQUE_ID_BYTES - 16 + i]);
  comm->rank = rank, comm->size = size, comm->busy_polls = POLLS_IN_PROGRESS;
  char event[64];
  snprintf(event, sizeof event, "init %s", comm->name);
  note(event);
  publish(comm, -1, "", 0);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  if (comm->aborted) abort(); /* the real one has freed it */
  comm->joined = comm->joined || all_published(comm, -1);
  *state = !comm->joined || comm->busy_polls ? ncclInProgress : ncclSuccess;
  if (comm->joined && comm->busy_polls) comm->busy_polls--;
  if (fault("reports a remote error") && comm->done < comm->queued && *state == ncclSuccess)
    *state = fail(ncclRemoteError, "Connection closed by remote peer");
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  note("abort");
  comm->aborted = 1, comm->busy_polls = 0;
  while (fault("hangs in abort")) pause();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd(void) {
  note("group");
  group_depth--;
  return ncclInProgress;
}

static ncclResult_t enqueue(ncclComm_t comm, struct Call call) {
  if (comm->aborted || !comm->joined || group_depth != 1) return fail(ncclInvalidUsage, "not ready, or in no group");
  if (!width(call.type) || !call.send || !call.receive) return fail(ncclInvalidArgument, "bad type or buffer");
  comm->calls[comm->queued++ % MOST_CALLS] = call;
  comm->busy_polls = POLLS_IN_PROGRESS;
  latest = comm;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, (struct Call){ALL_REDUCE, send, receive, count, type, op, .stream = stream});
}

ncclResult_t ncclReduce(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, (struct Call){REDUCE, send, receive, count, type, op, root, .stream = stream});
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, (struct Call){REDUCE_SCATTER, send, receive, count, type, op, .stream = stream});
}

ncclResult_t ncclBroadcast(const void *send, void *receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, (struct Call){BROADCAST, send, receive, count, type, .root = root, .stream = stream});
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return enqueue(comm, (struct Call){ALL_GATHER, send, receive, count, type, .stream = stream});
}
