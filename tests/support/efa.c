/* A libfabric that presents the real one's tcp provider, on the loopback, as EFA or Cassini. efa.py sets its variables.
 *
 * It refuses what those providers refuse, and says why on stderr. It tests hva, never a NIC or a provider.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* These are newer than the headers of 1.17. */
enum { CUDA_API = 10, SHARED_MEMORY, MAX_MSG_SIZE, INJECT_RMA_SIZE = 18 };
enum { EMULATED_READ = -(0xefa << 16) + 1, EMULATED_WRITE, SENDRECV_IN_ORDER = EMULATED_READ + 4, WRITE_IN_ORDER };
#define MR_DMABUF (1ULL << 40)
struct dmabuf { int fd; uint64_t offset; size_t len; char *base; };

enum { SMALL = 1024, PACKET = 8928, MOST_PARTNERS = 1024, MOST_FAILURES = 4096, MOST_RECEIVES = 16, KEY_SHIFT = 16 };
#define REQUIRE(condition, error, why) \
    do { if (!(condition)) return fprintf(stderr, "libfabric stand-in: %s\n", why), -(error); } while (0)
#define REAL(name) ((__typeof__(name) *)dlsym(library(), #name))

static const char *setting(const char *name) { return getenv(name) ?: ""; }

static bool listed(const char *variable, const char *word) {
    char *words = strdupa(setting(variable));
    for (char *each; (each = strsep(&words, ","));)
        if (!strcmp(each, word)) return true;
    return false;
}

static bool has(const char *trait) { return listed("STAND_IN_TRAITS", trait); }
static bool is_cxi(void) { return !strcmp(setting("STAND_IN_PROVIDER"), "cxi"); }
static bool is_direct(const struct fi_info *info) { return !strcmp(info->fabric_attr->name, "efa-direct"); }

/* It is loaded apart, so that its calls to its own functions don't come here. */
static void *library(void) {
    static void *handle;
    return handle = handle ?: dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
}

/* A provider reads its variables once, as it is loaded. */
static bool shm_is_off;

/* Asking for atomics changes how tcp works, so only a domain that wants them gets that form. */
static struct fi_info *loopback_with(bool atomics) {
    static struct fi_info *forms[2];
    struct fi_info *found = forms[atomics];
    if (found) return found;
    if (!forms[!atomics]) shm_is_off = !strcmp(setting("FI_EFA_ENABLE_SHM_TRANSFER"), "0");
    char *asked = getenv("FI_PROVIDER");
    setenv("FI_PROVIDER", "tcp", 1), setenv("FI_TCP_IFACE", "lo", 1);
    /* By default each endpoint clears tens of MiB of buffers, which is most of a test's time. */
    setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 1), setenv("FI_OFI_RXM_BUFFER_SIZE", "1024", 1);
    setenv("FI_OFI_RXM_EAGER_LIMIT", "16384", 1);
    struct fi_info *hints = REAL(fi_dupinfo)(NULL);
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_SOURCE | (atomics ? FI_ATOMIC : 0), hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_RDM, hints->domain_attr->cq_data_size = 4;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    if (REAL(fi_getinfo)(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &found)) abort();
    asked ? setenv("FI_PROVIDER", asked, 1) : unsetenv("FI_PROVIDER");
    return forms[atomics] = found;
}

static struct fi_info *loopback(void) { return loopback_with(false); }

/* Each real object has one of these as its context. It holds the changed operations, and the real ones. */
struct object {
    struct fi_ops ops, *real;
    bool direct, failing, with_hmem, without_shm;
    uint64_t caps;
    union {
        struct { struct fi_ops_fabric fabric, *real_fabric; };
        struct { struct fi_ops_domain domain, *real_domain; struct fi_ops_mr mr, *real_mr; };
        struct { struct fi_ops_av av, *real_av; bool failing_partners[MOST_PARTNERS]; };
        struct {
            struct fi_ops_cq cq, *real_cq; size_t entry_size, failed, reported; void *failures[MOST_FAILURES];
            /* The latest receives that have not ended. */
            struct { void *context, *page; } receives[MOST_RECEIVES]; size_t posted;
        };
        struct {
            struct fi_ops_ep ep; struct fi_ops_cm cm, *real_cm; struct fi_ops_msg msg, *real_msg;
            struct fi_ops_rma rma, *real_rma; struct fi_ops_tagged tagged, *real_tagged;
            struct fi_ops_atomic atomic, *real_atomic;
            struct object *queue, *partners; int regions; bool stalled;
        };
    };
};
#define OF(handle) ((struct object *)((struct fid *)(handle))->context)
#define TAKE_OVER(handle, table, name) \
    (OF(handle)->real_##name = (handle)->table, OF(handle)->name = *(handle)->table, (handle)->table = &OF(handle)->name)

static void adopt(struct fid *fid, const struct object *parent) {
    struct object *made = fid->context = calloc(1, sizeof *made);
    made->real = fid->ops, made->ops = *fid->ops, fid->ops = &made->ops;
    made->without_shm = shm_is_off;
    if (parent) made->direct = parent->direct, made->failing = parent->failing, made->with_hmem = parent->with_hmem;
    if (parent) made->caps = parent->caps;
}

/* ---- Memory regions. A key holds the address that names its region's first byte, so a sender can find the offset. */

struct region {
    struct fid_mr mr, *real;
    struct fid_domain *domain;
    struct object *endpoint;
    /* `named` is the caller's address of the bytes at `mapped`. They differ for a dma-buf, which is a memfd here. */
    char *named, *mapped;
    size_t size, lead;
    uint64_t access;
};

static int region_enable(struct region *region) {
    static uint16_t count;
    uint64_t key = (is_cxi() ? 0 : (uint64_t)region->named << KEY_SHIFT) | ++count;
    struct fi_mr_attr attr = {&(struct iovec){region->mapped, region->size}, 1, region->access, .requested_key = key};
    region->mr.key = key;
    return OF(region->domain)->real_mr->regattr(&region->domain->fid, &attr, 0, &region->real);
}

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    struct region *region = (struct region *)fid;
    REQUIRE(is_cxi(), FI_ENOSYS, "efa binds no region");
    REQUIRE(endpoint->fclass == FI_CLASS_EP && !region->endpoint, FI_EINVAL, "a region is bound once, to an endpoint");
    (region->endpoint = OF(endpoint))->regions++;
    return 0;
}

static int region_control(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    REQUIRE(command == FI_ENABLE && region->endpoint && !region->real, FI_EINVAL, "only a bound region is enabled");
    return region_enable(region);
}

static int region_close(struct fid *fid) {
    struct region *region = (struct region *)fid;
    int code = region->real ? fi_close(&region->real->fid) : 0;
    if (region->endpoint) region->endpoint->regions--;
    if (region->mapped != region->named) munmap(region->mapped - region->lead, region->lead + region->size);
    region->real = NULL;
    return code;
}

static int regattr(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr) {
    static struct fi_ops ops = {sizeof ops, region_close, region_bind, region_control};
    struct region made = {.mr = {{FI_CLASS_MR, NULL, &ops}, NULL, FI_KEY_NOTAVAIL}, .access = attr->access};
    REQUIRE(attr->iov_count == 1, FI_EINVAL, "a region has one extent");
    if (attr->iface != FI_HMEM_SYSTEM) {
        bool known = attr->iface == FI_HMEM_CUDA ? has("cuda") : attr->iface == FI_HMEM_ROCR && has("rocr");
        REQUIRE(known && OF(domain)->with_hmem, FI_ENOSYS, "the domain doesn't take that kind of memory");
        REQUIRE(!(OF(domain)->failing && has("host-memory-works")), FI_EINVAL, "this NIC can't reach the GPU");
        REQUIRE(flags & MR_DMABUF || !has("no-peer-memory"), FI_EFAULT, "the driver can't pin GPU memory");
    }
    if (flags & MR_DMABUF) {
        const struct dmabuf *buffer = (const struct dmabuf *)attr->mr_iov;
        struct stat file;
        REQUIRE(fi_version() >= FI_VERSION(1, 20), FI_EBADFLAGS, "FI_MR_DMABUF needs 1.20");
        REQUIRE(!has("no-dmabuf"), FI_EOPNOTSUPP, "the driver imports no dma-buf");
        REQUIRE(attr->iface != FI_HMEM_SYSTEM, FI_EINVAL, "a GPU's dma-buf is not the host's memory");
        REQUIRE(!fstat(buffer->fd, &file), FI_EBADF, "the dma-buf is closed");
        REQUIRE(buffer->offset + buffer->len <= (size_t)file.st_size, FI_EINVAL, "the region runs past its dma-buf");
        REQUIRE((uintptr_t)buffer->base % getpagesize() == 0, FI_EINVAL, "a dma-buf starts at a page");
        made.named = buffer->base + buffer->offset, made.size = buffer->len, made.lead = buffer->offset;
        made.mapped = mmap(NULL, made.lead + made.size, PROT_READ | PROT_WRITE, MAP_SHARED, buffer->fd, 0);
        REQUIRE(made.mapped != MAP_FAILED, FI_EINVAL, "the descriptor is no dma-buf");
        made.mapped += made.lead;
    } else {
        made.named = made.mapped = attr->mr_iov->iov_base, made.size = attr->mr_iov->iov_len;
    }
    struct region *region = memcpy(malloc(sizeof made), &made, sizeof made);
    region->domain = (struct fid_domain *)domain, region->mr.mem_desc = region, *mr = &region->mr;
    return is_cxi() ? 0 : region_enable(region);
}

static int reg(struct fid *domain, const void *buffer, size_t size, uint64_t access, uint64_t offset, uint64_t key,
               uint64_t flags, struct fid_mr **mr, void *context) {
    return regattr(domain, &(struct fi_mr_attr){&(struct iovec){(void *)buffer, size}, 1, access, offset, key}, flags, mr);
}

/* ---- Requests. Every call becomes its `msg` form. */

enum op { SEND, RECV, TSEND, TRECV, READ, WRITE };
struct request {
    const void *buffer; size_t size; struct region *region; fi_addr_t to; void *context;
    uint64_t flags, data, tag, ignore, address, key;
    /* A send's second buffer. */
    struct iovec rest; struct region *rest_region;
};

/* Turns a buffer's address into that of the region's own mapping. */
static int translate(struct object *self, struct iovec *iov, const struct region *region, uint64_t flags) {
    REQUIRE(region || is_cxi() || !iov->iov_len || flags & FI_INJECT, FI_EINVAL, "efa needs a buffer's descriptor");
    if (!region || !iov->iov_len) return 0;
    size_t offset = (char *)iov->iov_base - region->named;
    REQUIRE(region->real, FI_EINVAL, "the region is closed, or not bound and enabled");
    REQUIRE(!is_cxi() || region->endpoint == self, FI_EINVAL, "the region is another endpoint's");
    REQUIRE(offset <= region->size && iov->iov_len <= region->size - offset, FI_EINVAL, "the buffer is not in its region");
    iov->iov_base = region->mapped + offset;
    return 0;
}

static bool is_lost(struct object *self, fi_addr_t to, size_t size) {
    bool theirs = to < MOST_PARTNERS && self->partners->failing_partners[to];
    bool lost = has("reach-each-other") ? self->failing != theirs : self->failing || theirs;
    return lost && !has("host-memory-works") && (size > SMALL || !has("small-arrive"));
}

static ssize_t lose(struct object *self, void *context) {
    if (!atoi(setting("STAND_IN_ERROR"))) return self->stalled = true, 0;
    if (self->queue->failed - self->queue->reported == MOST_FAILURES) return -FI_EAGAIN;
    self->queue->failures[self->queue->failed++ % MOST_FAILURES] = context;
    return 0;
}

static ssize_t post(struct fid_ep *ep, enum op op, struct request r) {
    struct object *self = OF(ep);
    struct iovec iov[] = {{(void *)r.buffer, r.size}, r.rest};
    int code = translate(self, iov, r.region, r.flags) ?: translate(self, iov + 1, r.rest_region, r.flags);
    if (code) return code;
    r.size += r.rest.iov_len;
    REQUIRE(!self->direct || (op != TSEND && op != TRECV), FI_ENOSYS, "efa-direct has no tags");
    REQUIRE(!self->direct || op != SEND || r.size <= PACKET, FI_EINVAL, "efa-direct sends one packet at most");
    if (is_cxi() && op == WRITE && r.flags & FI_REMOTE_CQ_DATA)
        REQUIRE(atoi(setting("FI_CXI_ENABLE_WRITEDATA")), FI_ENOSYS, "cxi writes no data without FI_CXI_ENABLE_WRITEDATA");
    REQUIRE(!(r.flags & FI_FENCE) || self->caps & FI_FENCE, FI_EINVAL, "a fence needs the capability");
    r.flags &= ~FI_FENCE;
    if (op != RECV && op != TRECV && is_lost(self, r.to, r.size)) return lose(self, r.context);
    struct fi_rma_iov there = {r.address - (r.key >> KEY_SHIFT), r.size, r.key};
    struct fi_msg msg = {iov, NULL, r.rest.iov_len ? 2 : 1, r.to, r.context, r.data};
    struct fi_msg_tagged tagged = {iov, NULL, 1, r.to, r.tag, r.ignore, r.context, r.data};
    /* tcp doesn't tell the target a write's length, so that goes in the upper half of the data. */
    struct fi_msg_rma rma = {iov, NULL, 1, r.to, &there, 1, r.context, (uint32_t)r.data | r.size << 32};
    r.flags |= FI_COMPLETION;
    if (op == RECV || op == TRECV) {
        size_t place = self->queue->posted++ % MOST_RECEIVES;
        self->queue->receives[place].context = r.context;
        self->queue->receives[place].page = iov->iov_base - (uintptr_t)iov->iov_base % getpagesize();
    }
    switch (op) {
    case SEND: return self->real_msg->sendmsg(ep, &msg, r.flags);
    case RECV: return self->real_msg->recvmsg(ep, &msg, r.flags);
    case TSEND: return self->real_tagged->sendmsg(ep, &tagged, r.flags);
    case TRECV: return self->real_tagged->recvmsg(ep, &tagged, r.flags);
    case READ: return self->real_rma->readmsg(ep, &rma, r.flags);
    default: return self->real_rma->writemsg(ep, &rma, r.flags);
    }
}

#define CALL(name, qualifier, ...) \
    static ssize_t name(struct fid_ep *ep, qualifier void *buffer, size_t size, void *desc, __VA_ARGS__, void *context)
#define POST(op, ...) return post(ep, op, (struct request){buffer, size, desc, to, context, __VA_ARGS__})
#define POST_MSG(op, ...) \
    return post(ep, op, (struct request){m->msg_iov->iov_base, m->msg_iov->iov_len, m->desc ? *m->desc : NULL, m->addr, \
                                         m->context, flags, m->data, __VA_ARGS__})
CALL(ep_send, const, fi_addr_t to) { POST(SEND); }
CALL(ep_recv, , fi_addr_t to) { POST(RECV); }
CALL(ep_senddata, const, uint64_t data, fi_addr_t to) { POST(SEND, FI_REMOTE_CQ_DATA, data); }
CALL(ep_tsend, const, fi_addr_t to, uint64_t tag) { POST(TSEND, .tag = tag); }
CALL(ep_trecv, , fi_addr_t to, uint64_t tag, uint64_t ignore) { POST(TRECV, .tag = tag, ignore); }
CALL(ep_read, , fi_addr_t to, uint64_t address, uint64_t key) { POST(READ, .address = address, key); }
CALL(ep_write, const, fi_addr_t to, uint64_t address, uint64_t key) { POST(WRITE, .address = address, key); }
CALL(ep_writedata, const, uint64_t data, fi_addr_t to, uint64_t address, uint64_t key) {
    POST(WRITE, FI_REMOTE_CQ_DATA, data, .address = address, key);
}
static ssize_t ep_sendmsg(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags) {
    REQUIRE(m->iov_count == 1 || (m->iov_count == 2 && !is_cxi()), FI_EINVAL, "the message has too many buffers");
    if (m->iov_count == 2) POST_MSG(SEND, .rest = m->msg_iov[1], m->desc[1]);
    POST_MSG(SEND);
}
static ssize_t ep_recvmsg(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags) { POST_MSG(RECV); }
static ssize_t ep_writemsg(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) {
    REQUIRE(!is_cxi() || !(flags & FI_REMOTE_CQ_DATA), FI_EBADFLAGS, "cxi writes data by fi_writedata alone");
    POST_MSG(WRITE, .address = m->rma_iov->addr, m->rma_iov->key);
}
static ssize_t ep_readmsg(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) {
    POST_MSG(READ, .address = m->rma_iov->addr, m->rma_iov->key);
}

/* Atomics are in host memory, so only the remote address changes. `result` is NULL for one that doesn't fetch. */
static ssize_t ep_compare(struct fid_ep *ep, const struct fi_msg_atomic *m, const struct fi_ioc *compared, void **compared_desc,
                          size_t compared_count, struct fi_ioc *result, void **result_desc, size_t count, uint64_t flags) {
    struct object *self = OF(ep);
    REQUIRE(self->caps & FI_ATOMIC, FI_EOPNOTSUPP, "an atomic needs the capability");
    REQUIRE(m->iov_count == 1 && m->msg_iov->count == 1 && m->rma_iov->count == 1, FI_EINVAL, "an atomic is of one word");
    REQUIRE(!result || is_cxi() || (result_desc && *result_desc), FI_EINVAL, "efa needs the result's descriptor");
    if (is_lost(self, m->addr, 8)) return lose(self, m->context);
    struct fi_rma_ioc there = {m->rma_iov->addr - (m->rma_iov->key >> KEY_SHIFT), 1, m->rma_iov->key};
    struct fi_msg_atomic msg = *m;
    msg.desc = NULL, msg.rma_iov = &there, flags |= FI_COMPLETION;
    if (compared) return self->real_atomic->compwritemsg(ep, &msg, compared, NULL, 1, result, NULL, 1, flags);
    return result ? self->real_atomic->readwritemsg(ep, &msg, result, NULL, 1, flags) : self->real_atomic->writemsg(ep, &msg, flags);
}
static ssize_t ep_fetch(struct fid_ep *ep, const struct fi_msg_atomic *m, struct fi_ioc *result, void **desc, size_t count,
                        uint64_t flags) {
    return ep_compare(ep, m, NULL, NULL, 0, result, desc, count, flags);
}
static ssize_t ep_atomic(struct fid_ep *ep, const struct fi_msg_atomic *m, uint64_t flags) {
    return ep_fetch(ep, m, NULL, NULL, 0, flags);
}

/* ---- Endpoints */

static int ep_getopt(fid_t fid, int level, int name, void *value, size_t *size) {
    if (is_cxi()) return -FI_ENOPROTOOPT;
    if (name == EMULATED_READ || name == EMULATED_WRITE) {
        REQUIRE(*size >= sizeof(bool), FI_ETOOSMALL, "the option is a bool");
        *(bool *)value = has(name == EMULATED_READ ? "emulated-read" : "emulated-write"), *size = sizeof(bool);
    } else if ((name == MAX_MSG_SIZE || name == INJECT_RMA_SIZE) && fi_version() >= FI_VERSION(2, 0)) {
        REQUIRE(*size >= sizeof(size_t), FI_ETOOSMALL, "the option is a size_t");
        size_t largest = OF(fid)->direct ? PACKET : SIZE_MAX, injected = OF(fid)->direct ? 0 : loopback()->tx_attr->inject_size;
        *(size_t *)value = name == MAX_MSG_SIZE ? largest : injected, *size = sizeof(size_t);
    } else {
        return -FI_ENOPROTOOPT;
    }
    return 0;
}

static int ep_setopt(fid_t fid, int level, int name, const void *value, size_t size) {
    bool in_order = name == SENDRECV_IN_ORDER || name == WRITE_IN_ORDER;
    if (name == MAX_MSG_SIZE && !is_cxi() && fi_version() >= FI_VERSION(2, 0))
        return OF(fid)->direct && *(size_t *)value > PACKET ? -FI_EINVAL : 0;
    if (name != CUDA_API && (is_cxi() || (name != SHARED_MEMORY && !in_order))) return -FI_ENOPROTOOPT;
    if (fi_version() < FI_VERSION(1, name == CUDA_API ? 18 : 19)) return -FI_ENOPROTOOPT;
    REQUIRE(size == sizeof(bool), FI_EINVAL, "the option is a bool");
    bool on = *(bool *)value;
    if (name == SHARED_MEMORY) OF(fid)->without_shm = !on;
    if (name == CUDA_API && !OF(fid)->direct) {
        if (!has("cuda")) return is_cxi() ? -FI_EOPNOTSUPP : -FI_EINVAL;
        if (!on && has(is_cxi() ? "no-gdrcopy" : "no-p2p")) return -FI_EOPNOTSUPP;
    }
    return in_order && on && !has("in-order") ? -FI_EOPNOTSUPP : 0;
}

static int ep_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    if (other->fclass != FI_CLASS_CNTR) *(other->fclass == FI_CLASS_CQ ? &OF(fid)->queue : &OF(fid)->partners) = OF(other);
    return OF(fid)->real->bind(fid, other, flags);
}

static int ep_control(struct fid *fid, int command, void *argument) {
    REQUIRE(is_cxi() || OF(fid)->direct || OF(fid)->without_shm, FI_EPERM, "data would pass the NIC by, in shared memory");
    return OF(fid)->real->control(fid, command, argument);
}

static int ep_close(struct fid *fid) {
    REQUIRE(!OF(fid)->regions, FI_EBUSY, "a region is still bound to the endpoint");
    REQUIRE(is_cxi() || OF(fid)->direct || !OF(fid)->stalled, FI_ETIMEDOUT, "efa would wait here for a stalled send");
    /* A provider makes progress as it closes, and may copy a message into a posted receive. */
    for (int place = 0; place < MOST_RECEIVES; place++)
        if (OF(fid)->queue && OF(fid)->queue->receives[place].context)
            REQUIRE(!msync(OF(fid)->queue->receives[place].page, 1, MS_ASYNC), FI_EFAULT, "a posted receive's memory is gone");
    return OF(fid)->real->close(fid);
}

/* An address's padding tells the other end that this NIC is failing. */
static int ep_getname(fid_t fid, void *name, size_t *size) {
    int code = OF(fid)->real_cm->getname(fid, name, size);
    if (!code) ((struct sockaddr_in *)name)->sin_zero[0] = OF(fid)->failing;
    return code;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **opened, void *context) {
    int code = OF(domain)->real_domain->endpoint(domain, loopback_with(OF(domain)->caps & FI_ATOMIC), opened, NULL);
    if (code) return code;
    struct fid_ep *ep = *opened;
    adopt(&ep->fid, OF(domain));
    struct object *self = OF(ep);
    TAKE_OVER(ep, cm, cm), TAKE_OVER(ep, msg, msg), TAKE_OVER(ep, rma, rma), TAKE_OVER(ep, tagged, tagged);
    self->ep = *ep->ops, ep->ops = &self->ep, self->ep.getopt = ep_getopt, self->ep.setopt = ep_setopt;
    self->ops.bind = ep_bind, self->ops.control = ep_control, self->ops.close = ep_close, self->cm.getname = ep_getname;
    self->msg.send = ep_send, self->msg.recv = ep_recv, self->msg.senddata = ep_senddata;
    self->msg.sendmsg = ep_sendmsg, self->msg.recvmsg = ep_recvmsg;
    self->tagged.send = ep_tsend, self->tagged.recv = ep_trecv;
    self->rma.read = ep_read, self->rma.write = ep_write, self->rma.writedata = ep_writedata, self->rma.writemsg = ep_writemsg;
    self->rma.readmsg = ep_readmsg;
    if (ep->atomic) TAKE_OVER(ep, atomic, atomic);
    self->atomic.writemsg = ep_atomic, self->atomic.readwritemsg = ep_fetch, self->atomic.compwritemsg = ep_compare;
    return 0;
}

/* ---- Address vectors and queues */

static int av_insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *number, uint64_t flags, void *context) {
    struct sockaddr_in address = *(const struct sockaddr_in *)name;
    bool failing = address.sin_zero[0];
    REQUIRE(count == 1 && address.sin_addr.s_addr == htonl(INADDR_LOOPBACK), FI_EINVAL, "that is not one of our addresses");
    address.sin_zero[0] = 0;
    int inserted = OF(av)->real_av->insert(av, &address, 1, number, flags, context);
    if (inserted == 1 && *number < MOST_PARTNERS) OF(av)->failing_partners[*number] = failing;
    return inserted;
}

static int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context) {
    int code = OF(domain)->real_domain->av_open(domain, attr, av, NULL);
    if (!code) adopt(&(*av)->fid, OF(domain)), TAKE_OVER(*av, ops, av), OF(*av)->av.insert = av_insert;
    return code;
}

static void forget_receive(struct object *queue, const void *context) {
    for (int place = 0; place < MOST_RECEIVES; place++)
        if (queue->receives[place].context == context) queue->receives[place].context = NULL;
}

static ssize_t cq_readfrom(struct fid_cq *cq, void *entries, size_t count, fi_addr_t *sources) {
    if (OF(cq)->failed > OF(cq)->reported) return -FI_EAVAIL;
    ssize_t taken = OF(cq)->real_cq->readfrom(cq, entries, count, sources);
    for (ssize_t position = 0; position < taken; position++) {
        struct fi_cq_data_entry *entry = entries + position * OF(cq)->entry_size;
        forget_receive(OF(cq), entry->op_context);
        if (entry->flags & FI_REMOTE_WRITE) entry->len = entry->data >> 32, entry->data = (uint32_t)entry->data;
    }
    return taken;
}

static ssize_t cq_read(struct fid_cq *cq, void *entries, size_t count) { return cq_readfrom(cq, entries, count, NULL); }

static ssize_t cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct object *self = OF(cq);
    if (self->failed == self->reported) {
        ssize_t taken = self->real_cq->readerr(cq, entry, flags);
        if (taken == 1) forget_receive(self, entry->op_context);
        return taken;
    }
    *entry = (struct fi_cq_err_entry){.op_context = self->failures[self->reported++ % MOST_FAILURES], .err_data = self};
    entry->err = atoi(setting("STAND_IN_ERROR")), entry->prov_errno = atoi(setting("STAND_IN_PROVIDER_ERROR"));
    return 1;
}

static const char *cq_strerror(struct fid_cq *cq, int error, const void *data, char *text, size_t size) {
    return data == OF(cq) ? setting("STAND_IN_ERROR_TEXT") : OF(cq)->real_cq->strerror(cq, error, data, text, size);
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
    int code = OF(domain)->real_domain->cq_open(domain, attr, cq, NULL);
    if (code) return code;
    adopt(&(*cq)->fid, OF(domain)), TAKE_OVER(*cq, ops, cq);
    OF(*cq)->entry_size = attr->format == FI_CQ_FORMAT_DATA ? sizeof(struct fi_cq_data_entry) : sizeof(struct fi_cq_tagged_entry);
    struct fi_ops_cq *ops = (*cq)->ops;
    ops->read = cq_read, ops->readfrom = cq_readfrom, ops->readerr = cq_readerr, ops->strerror = cq_strerror;
    return 0;
}

/* efa's wait gives up after a few polls, and then reports success. */
static int cntr_wait_briefly(struct fid_cntr *cntr, uint64_t threshold, int timeout) { return fi_cntr_read(cntr), 0; }

static int open_cntr(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **cntr, void *context) {
    static struct fi_ops_cntr ops;
    int code = OF(domain)->real_domain->cntr_open(domain, attr, cntr, NULL);
    if (!code && !is_cxi()) ops = *(*cntr)->ops, ops.wait = cntr_wait_briefly, (*cntr)->ops = &ops;
    return code;
}

/* ---- Fabrics and domains */

static bool has_feature(const char *name) { return !strcmp(name, "mixed_hmem_iov"); }

static int open_ops(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context) {
    static bool (*features[])(const char *) = {has_feature};
    if (is_cxi() || fi_version() < FI_VERSION(2, 6)) return -FI_ENOSYS;
    return strcmp(name, "efa feature ops") ? -FI_EINVAL : (*ops = features, 0);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    REQUIRE(is_direct(info) == OF(fabric)->direct, FI_EINVAL, "the domain is another fabric's");
    REQUIRE(!has("no-service"), FI_ENOSYS, "no CXI service admits this process");
    int code = OF(fabric)->real_fabric->domain(fabric, loopback_with(info->caps & FI_ATOMIC), domain, NULL);
    if (code) return code;
    adopt(&(*domain)->fid, OF(fabric)), TAKE_OVER(*domain, ops, domain), TAKE_OVER(*domain, mr, mr);
    struct object *self = OF(*domain);
    self->failing = listed("STAND_IN_FAILING", info->domain_attr->name), self->with_hmem = info->caps & FI_HMEM;
    self->domain.av_open = open_av, self->domain.cq_open = open_cq, self->domain.endpoint = open_endpoint;
    self->caps = info->caps, self->domain.cntr_open = open_cntr, self->mr.reg = reg, self->mr.regattr = regattr;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    int code = REAL(fi_fabric)(loopback()->fabric_attr, fabric, NULL);
    if (code) return code;
    adopt(&(*fabric)->fid, NULL), TAKE_OVER(*fabric, ops, fabric);
    struct object *self = OF(*fabric);
    self->direct = !strcmp(attr->name, "efa-direct"), self->fabric.domain = open_domain, self->ops.ops_open = open_ops;
    return 0;
}

/* ---- What is on offer */

static uint64_t mr_mode(uint64_t caps) {
    uint64_t of_efa = FI_MR_LOCAL | FI_MR_VIRT_ADDR | (caps & FI_HMEM ? FI_MR_HMEM : 0);
    return FI_MR_ALLOCATED | FI_MR_PROV_KEY | (is_cxi() ? FI_MR_ENDPOINT : of_efa);
}

static bool suits(const struct fi_info *hints, bool direct) {
    bool hmem = (has("cuda") || has("rocr")) && !(direct && has("no-p2p"));
    if (direct && !has("direct")) return false;
    if (!hints) return true;
    if ((hints->caps & FI_HMEM && !hmem) || mr_mode(hints->caps) & ~hints->domain_attr->mr_mode) return false;
    if (hints->caps & FI_ATOMIC && (direct || has("no-atomics"))) return false;
    if (hints->caps & FI_FENCE && !is_cxi()) return false;
    bool ordered = hints->caps & FI_TAGGED || hints->tx_attr->msg_order;
    return !direct || (hints->mode & FI_CONTEXT2 && !ordered && !(hints->caps & FI_RMA && has("emulated-write")));
}

static struct fi_info *offer(const struct fi_info *hints, uint32_t version, const char *fabric, const char *domain) {
    struct fi_info *info = REAL(fi_dupinfo)(loopback());
    struct fi_bus_attr *bus = calloc(1, sizeof *bus);
    struct fi_pci_attr *pci = &bus->attr.pci;
    if (sscanf(domain, "%m[^=]=%hx:%hhx:%hhx.%hhx", &info->domain_attr->name, &pci->domain_id, &pci->bus_id,
               &pci->device_id, &pci->function_id) == 5)
        bus->bus_type = FI_BUS_PCI;
    info->nic = calloc(1, sizeof *info->nic), info->nic->bus_attr = bus;
    info->fabric_attr->name = strdup(fabric), info->fabric_attr->prov_name = strdup(setting("STAND_IN_PROVIDER"));
    info->fabric_attr->api_version = version, info->mode = is_direct(info) ? FI_CONTEXT2 : 0;
    if (hints && hints->caps) info->caps = hints->caps | FI_SEND | FI_RECV;
    if (info->caps & FI_RMA && !(info->caps & (FI_READ | FI_WRITE)))
        info->caps |= FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    info->domain_attr->mr_mode = mr_mode(info->caps), info->domain_attr->cq_data_size = is_cxi() ? 8 : 4;
    info->tx_attr->iov_limit = is_cxi() ? 1 : 2;
    if (is_direct(info)) info->ep_attr->max_msg_size = info->caps & FI_RMA ? 1 << 30 : PACKET;
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **found) {
    const char *provider = setting("STAND_IN_PROVIDER"), *asked = setting("FI_PROVIDER");
    struct fi_info **last = found;
    *found = NULL;
    REQUIRE(version <= fi_version(), FI_ENOSYS, "that interface is newer than the library");
    if (flags & FI_PROV_ATTR_ONLY) return *found = offer(NULL, version, provider, provider), 0;
    if (*asked && !listed("FI_PROVIDER", provider)) return -FI_ENODATA;
    for (int direct = 1; direct >= 0; direct--) {
        char *domains = strdupa(setting("STAND_IN_DOMAINS"));
        for (char *domain; suits(hints, direct) && (domain = strsep(&domains, ",")) && *domain; last = &(*last)->next)
            *last = offer(hints, version, direct ? "efa-direct" : provider, domain);
    }
    return *found ? 0 : -FI_ENODATA;
}

uint32_t fi_version(void) {
    unsigned major = 0, minor = 0;
    sscanf(setting("STAND_IN_VERSION"), "%u.%u", &major, &minor);
    return FI_VERSION(major, minor);
}

/* The real library knows nothing of our `nic`s, so the copies of an entry share one, which is never freed. */
struct fi_info *fi_dupinfo(const struct fi_info *info) {
    if (!info) return REAL(fi_dupinfo)(NULL);
    struct fi_info bare = *info;
    bare.nic = NULL;
    struct fi_info *copy = REAL(fi_dupinfo)(&bare);
    return copy->nic = info->nic, copy;
}

void fi_freeinfo(struct fi_info *info) {
    for (struct fi_info *each = info; each; each = each->next) each->nic = NULL;
    REAL(fi_freeinfo)(info);
}

const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
