package handlers

import (
	"net/http"

	"golang.org/x/sync/errgroup"

	"example.com/shop/helpers"
)

type pool interface{ Go(func()) }

func (s *server) spawnRefresh() { helpers.Spawn(func() { s.refresh() }) }

func (s *server) queueRefresh(p pool) { p.Go(s.refresh) }

func (s *server) pingInGroup() error {
	var g errgroup.Group
	g.Go(s.store.PingAlone)
	return g.Wait()
}

func (s *server) startsWorkThroughWrappers(_ http.ResponseWriter, _ *http.Request, p pool) {
	s.spawnRefresh()
	s.queueRefresh(p)
	helpers.Spawn(s.refreshForEver)

	helpers.Spawn(s.refresh) // want `context:`
	s.pingInGroup()          // want `context:`
}
