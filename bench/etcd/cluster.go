//go:build unix

package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
)

type member struct {
	name, client, peer string
	arguments          []string
	process            *exec.Cmd
}

func (m *member) start() error {
	m.process = exec.Command("etcd", m.arguments...)
	return m.process.Start()
}

func (m *member) kill() {
	if m.process != nil && m.process.Process != nil {
		_ = m.process.Process.Kill()
		_ = m.process.Wait() // It reports the kill.
	}
}

func dial(members []*member, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	var state resolver.State
	for _, m := range members {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: m.client})
	}
	r := manual.NewBuilderWithScheme("etcd")
	r.InitialState(state)
	return grpc.NewClient("etcd:///", append(options, grpc.WithResolvers(r), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
}

func startCluster() (members []*member, stop func(), err error) {
	dir, err := os.MkdirTemp("", "etcd")
	stop = func() {
		for _, m := range members {
			m.kill()
		}
		_ = os.RemoveAll(dir)
	}
	if err != nil {
		return nil, stop, err
	}
	addresses, err := freeAddresses(6)
	if err != nil {
		return nil, stop, err
	}
	var cluster []string
	for i := range 3 {
		m := &member{name: fmt.Sprint("member", i), client: addresses[2*i], peer: "http://" + addresses[2*i+1]}
		members, cluster = append(members, m), append(cluster, m.name+"="+m.peer)
	}
	for _, m := range members {
		m.arguments = []string{"--name", m.name, "--data-dir", filepath.Join(dir, m.name),
			"--listen-client-urls", "http://" + m.client, "--advertise-client-urls", "http://" + m.client,
			"--listen-peer-urls", m.peer, "--initial-advertise-peer-urls", m.peer, "--initial-cluster", strings.Join(cluster, ",")}
		if err := m.start(); err != nil {
			return members, stop, err
		}
	}
	return members, stop, nil
}

func freeAddresses(n int) (addresses []string, _ error) {
	for range n {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer l.Close() //nolint:errcheck // Each stays open until the end, so that no port comes twice.
		addresses = append(addresses, l.Addr().String())
	}
	return addresses, nil
}

const isLeader, isFollower = "etcd_server_is_leader 1", "etcd_server_is_leader 0"

// await returns a member that has the role, once every member knows the leader.
func await(members []*member, role string) (*member, error) {
	for end := time.Now().Add(time.Minute); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		if !slices.ContainsFunc(members, func(m *member) bool { return !m.reports("etcd_server_has_leader 1") }) {
			if i := slices.IndexFunc(members, func(m *member) bool { return m.reports(role) }); i >= 0 {
				return members[i], nil
			}
		}
	}
	return nil, errors.New("etcd elected no leader within a minute")
}

func (m *member) reports(metric string) bool {
	resp, err := (&http.Client{Timeout: time.Second}).Get("http://" + m.client + "/metrics")
	if err != nil {
		return false
	}
	defer resp.Body.Close() //nolint:errcheck // It has been read.
	text, err := io.ReadAll(resp.Body)
	return err == nil && strings.Contains(string(text), "\n"+metric+"\n")
}
