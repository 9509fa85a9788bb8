//! The calls that are made for every record, on librdkafka's C interface.
//!
//! The generator shares cores with the brokers. For each record, the crate's safe interface would allocate and look up
//! the topic's name, and take the queue's lock, and its producer needs one more thread to wait for acknowledgements.

#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Mutex, PoisonError};
use std::task::Waker;

use millrace_client::Error;
use rdkafka::bindings as c;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::types::RDKafkaErrorCode as Code;

/// A record that was fetched, the outcome of one that was sent, or an error of a partition.
pub(super) struct Message<'a> {
    /// Its place among the link's topics.
    pub topic: usize,
    pub index: i32,
    /// Negative if it is not known.
    pub offset: i64,
    pub value: Option<&'a [u8]>,
    pub error: Option<Code>,
}

type Alarm = Mutex<Option<Waker>>;

/// A client, its topics, and the queue on which it has news.
pub(super) struct Link<C> {
    topics: Vec<NonNull<c::rd_kafka_topic_t>>,
    /// The partitions that are being fetched.
    fetching: Vec<(usize, i32)>,
    queue: *mut c::rd_kafka_queue_t,
    /// Boxed, since librdkafka holds its address.
    alarm: Box<Alarm>,
    pub client: C,
}

// SAFETY: librdkafka's handles may be used from any thread, and from several at once.
unsafe impl<C: Send> Send for Link<C> {}
// SAFETY: as above.
unsafe impl<C: Sync> Sync for Link<C> {}

impl Link<BaseProducer> {
    pub fn producing(client: BaseProducer, topics: &[String]) -> Result<Self, Error> {
        let handle = client.client().native_ptr();
        // SAFETY: `handle` is the client's, and the queue is a new reference to one of its own.
        unsafe { Self::new(client, handle, c::rd_kafka_queue_get_main(handle), topics) }
    }

    pub fn produce(&self, topic: usize, index: i32, key: Option<&[u8]>, value: &[u8]) -> Result<(), Code> {
        let (key, key_length) = key.map_or((null(), 0), |key| (key.as_ptr().cast(), key.len()));
        let (topic, bytes) = (self.topics[topic].as_ptr(), value.as_ptr().cast_mut().cast());
        // SAFETY: the topic is alive, and under this flag the key and the value are only read, before the call returns.
        let status = unsafe {
            c::rd_kafka_produce(topic, index, c::RD_KAFKA_MSG_F_COPY, bytes, value.len(), key, key_length, null_mut())
        };
        if status == 0 { Ok(()) } else { Err(last_error()) }
    }

    /// Takes every outcome that has arrived. The flag is set for a record that is known not to be in the log.
    pub fn outcomes(&self, waker: &Waker, mut take: impl FnMut(Message<'_>, bool)) {
        self.set_alarm(waker);
        // SAFETY: the queue is alive. An event owns its messages, and is destroyed once, after their last use.
        unsafe {
            while let Some(event) = NonNull::new(c::rd_kafka_queue_poll(self.queue, 0)).map(NonNull::as_ptr) {
                if c::rd_kafka_event_type(event) == c::RD_KAFKA_EVENT_DR {
                    while let Some(message) = c::rd_kafka_event_message_next(event).as_ref() {
                        let is_absent = c::rd_kafka_message_status(message)
                            == c::rd_kafka_msg_status_t::RD_KAFKA_MSG_STATUS_NOT_PERSISTED;
                        self.view(message).into_iter().for_each(|message| take(message, is_absent));
                    }
                }
                c::rd_kafka_event_destroy(event);
            }
        }
    }
}

impl Link<BaseConsumer> {
    pub fn consuming(client: BaseConsumer, topics: &[String]) -> Result<Self, Error> {
        let handle = client.client().native_ptr();
        // SAFETY: `handle` is the client's, and the queue is made from it.
        unsafe { Self::new(client, handle, c::rd_kafka_queue_new(handle), topics) }
    }

    /// Starts at offset 0. This way needs no group, so it leaves no topic of offsets in the cluster.
    pub fn fetch(&mut self, topic: usize, index: i32) -> Result<(), Code> {
        // SAFETY: the topic and the queue are alive.
        if unsafe { c::rd_kafka_consume_start_queue(self.topics[topic].as_ptr(), index, 0, self.queue) } != 0 {
            return Err(last_error());
        }
        self.fetching.push((topic, index));
        Ok(())
    }

    /// Takes everything that has been fetched.
    pub fn records(&self, waker: &Waker, mut take: impl FnMut(Message<'_>)) {
        type Visit<'a> = &'a mut dyn FnMut(&c::rd_kafka_message_t);
        unsafe extern "C" fn call(message: *mut c::rd_kafka_message_t, visit: *mut c_void) {
            // SAFETY: librdkafka passes a live message, and the pointer that it was given below.
            unsafe { (*visit.cast::<Visit<'_>>())(&*message) }
        }
        self.set_alarm(waker);
        let mut visit: Visit<'_> = &mut |message| {
            // SAFETY: the message is librdkafka's, and is alive during this call.
            unsafe { self.view(message) }.into_iter().for_each(&mut take);
        };
        // SAFETY: the queue is alive, and `visit` is called only on this thread, before this returns.
        unsafe { c::rd_kafka_consume_callback_queue(self.queue, 0, Some(call), (&raw mut visit).cast()) };
    }
}

impl<C> Link<C> {
    /// # Safety
    /// `handle` must be `client`'s, and `queue` a reference to a queue of it that nothing else destroys.
    unsafe fn new(
        client: C,
        handle: *mut c::rd_kafka_t,
        queue: *mut c::rd_kafka_queue_t,
        topics: &[String],
    ) -> Result<Self, Error> {
        unsafe extern "C" fn ring(_: *mut c::rd_kafka_t, alarm: *mut c_void) {
            // SAFETY: it is the link's alarm, and the link removes this callback before it frees that.
            let alarm = unsafe { &*alarm.cast::<Alarm>() };
            let waker = alarm.lock().unwrap_or_else(PoisonError::into_inner).take();
            waker.into_iter().for_each(Waker::wake);
        }
        let mut link = Self { topics: Vec::new(), fetching: Vec::new(), queue, alarm: Box::default(), client };
        // SAFETY: the queue is alive, and the alarm stays at this address.
        unsafe { c::rd_kafka_queue_cb_event_enable(queue, Some(ring), (&raw const *link.alarm).cast_mut().cast()) };
        for topic in topics {
            let refused = |reason: String| Error::Invalid(format!("librdkafka refuses the topic {topic:?}: {reason}"));
            let name = CString::new(topic.as_str()).map_err(|error| refused(error.to_string()))?;
            // SAFETY: the client is alive, and copies the name.
            let made = unsafe { c::rd_kafka_topic_new(handle, name.as_ptr(), null_mut()) };
            link.topics.push(NonNull::new(made).ok_or_else(|| refused(last_error().to_string()))?);
        }
        Ok(link)
    }

    /// It rings only when the queue stops being empty, so it must be set before the queue is emptied.
    fn set_alarm(&self, waker: &Waker) {
        *self.alarm.lock().unwrap_or_else(PoisonError::into_inner) = Some(waker.clone());
    }

    /// None for an error that names no topic.
    ///
    /// # Safety
    /// `message` must be one that librdkafka made.
    unsafe fn view<'a>(&self, message: &'a c::rd_kafka_message_t) -> Option<Message<'a>> {
        let topic = self.topics.iter().position(|topic| topic.as_ptr() == message.rkt)?;
        // SAFETY: a payload that is not null has `len` bytes, and lives as long as its message.
        let value = NonNull::new(message.payload)
            .map(|bytes| unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), message.len) });
        let error = (message.err != c::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR).then(|| message.err.into());
        Some(Message { topic, index: message.partition, offset: message.offset, value, error })
    }
}

impl<C> Drop for Link<C> {
    fn drop(&mut self) {
        // SAFETY: each handle is destroyed once, and the client, which is dropped after this, outlives them all.
        unsafe {
            c::rd_kafka_queue_cb_event_enable(self.queue, None, null_mut());
            for &(topic, index) in &self.fetching {
                c::rd_kafka_consume_stop(self.topics[topic].as_ptr(), index);
            }
            c::rd_kafka_queue_destroy(self.queue);
            self.topics.iter().for_each(|topic| c::rd_kafka_topic_destroy(topic.as_ptr()));
        }
    }
}

fn last_error() -> Code {
    // SAFETY: it only reads a thread-local value.
    unsafe { c::rd_kafka_last_error() }.into()
}
