// Drives franz-go or sarama, whichever the argument names. driver.py describes the interface.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/debug"
	"strings"
	"sync"
)

type record struct {
	Key, Value *string
}

type message struct {
	Job                                   int
	Command, Brokers, Topic, Group, Codec string
	Assignor, Action, Name, Value         string
	ID, Step, To                          string
	Timeout, Count                        int
	Settings                              map[string]string
	Headers                               [][2]string
	Offset                                int64
	Time                                  *int64
	Records                               []record
	Stop                                  bool
}

type job struct {
	message
	records chan record
	steps   chan message
	// Done once the job has been told to stop.
	running context.Context
	stop    context.CancelFunc
}

type fields map[string]any

type commands map[string]func(*job) (any, error)

var output sync.Mutex

func (j *job) report(event string, details fields) {
	details["job"], details["event"] = j.Job, event
	output.Lock()
	defer output.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(details); err != nil {
		log.Fatal(err)
	}
}

func (j *job) reportRecord(partition int32, offset, timestamp int64, key, value []byte, headers [][2]string) {
	j.report("record", fields{
		"partition": partition, "offset": offset, "timestamp": timestamp,
		"key": toText(key), "value": toText(value), "headers": append([][2]string{}, headers...),
	})
}

func (j *job) fail(err error) {
	j.report("failed", fields{"error": err.Error()})
}

func (j *job) seeds() []string {
	return strings.Split(j.Brokers, ",")
}

func (j *job) run(client commands) {
	if result, err := client[j.Command](j); err != nil {
		j.fail(err)
	} else {
		j.report("done", fields{"result": result})
	}
}

func toText(data []byte) any {
	if data == nil {
		return nil
	}
	return string(data)
}

func toBytes(text *string) []byte {
	if text == nil {
		return nil
	}
	return []byte(*text)
}

func versionOf(module string) func(*job) (any, error) {
	return func(*job) (any, error) {
		build, _ := debug.ReadBuildInfo()
		for _, dependency := range build.Deps {
			if dependency.Path == module {
				return strings.TrimPrefix(dependency.Version, "v"), nil
			}
		}
		return nil, fmt.Errorf("%s is not in this build", module)
	}
}

func main() {
	client := map[string]commands{"franz-go": franzCommands, "sarama": saramaCommands}[os.Args[1]]
	jobs, input := map[int]*job{}, json.NewDecoder(bufio.NewReader(os.Stdin))
	for {
		var next message
		if err := input.Decode(&next); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if next.Command != "" {
			// Roomy, so that a stalled producer does not hold up the input of other jobs.
			started := &job{message: next, records: make(chan record, 1<<16), steps: make(chan message, 1)}
			started.running, started.stop = context.WithCancel(context.Background())
			jobs[next.Job] = started
			go started.run(client)
		}
		current := jobs[next.Job]
		for _, record := range next.Records {
			current.records <- record
		}
		if next.Command == "" && next.Step != "" {
			current.steps <- next
		}
		if next.Stop && current.running.Err() == nil {
			close(current.records)
			close(current.steps)
			current.stop()
		}
	}
}
